// A package of ICU data with no items, in the "common data" format of unicode/udata.h.
#include <unicode/udata.h>

#include <array>
#include <cstdint>

struct alignas(16) EmptyIcuData {
  uint16_t header_bytes = 32;
  std::array<uint8_t, 2> magic{0xDA, 0x27};
  UDataInfo info{.size = sizeof(UDataInfo),
                 .isBigEndian = U_IS_BIG_ENDIAN,
                 .charsetFamily = U_CHARSET_FAMILY,
                 .sizeofUChar = U_SIZEOF_UCHAR,
                 .dataFormat = {'C', 'm', 'n', 'D'},
                 .formatVersion = {1}};
  alignas(16) uint32_t item_count = 0;
};

extern "C" constinit const EmptyIcuData U_ICUDATA_ENTRY_POINT{};
