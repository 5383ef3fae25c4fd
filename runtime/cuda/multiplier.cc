#include "runtime/cuda/multiplier.h"

#include <utility>

#include "convert/recipes/roles.h"

namespace kconv::gpu {
namespace {

// Rows are decoded so many at a time that they may still be in the GPU's cache for cuBLAS.
constexpr uint64_t kDecodedBytes = 32 * kMiB;
constexpr uint64_t kSmallTransferBytes = 256 * kKiB;
// One core copies more slowly than the bus, so several fill a pinned buffer, this much at a time.
constexpr uint64_t kTaskBytes = 512 * kKiB;

// A batch that goes a layer at a time is best served by room for tokens. Otherwise the default
// leaves room for a long prompt that comes after the weights have settled.
WeightCache::Limits limits_of(const Device& device, const BackendOptions& options,
                              const GpuOptions& gpu) {
  const uint64_t memory = device.memory_bytes();
  if (gpu.weight_bytes || options.is_streamed) {
    return {gpu.weight_bytes.value_or(memory / 2), spare_bytes(device)};
  }
  return {memory, std::min(2 * kGiB, memory / 4)};
}

std::vector<Piece> cut_into_pieces(size_t heads, size_t rows, size_t most_rows) {
  std::vector<Piece> pieces;
  // cuBLAS is fastest on whole tiles.
  most_rows = most_rows >= rows || most_rows < 128 ? std::max<size_t>(most_rows, 1)
                                                   : round_down(most_rows, 128);
  for_each_slice(
      heads,
      [&](size_t head, size_t count) {
        for_each_slice(
            rows,
            [&](size_t row, size_t row_count) { pieces.push_back({head, count, row, row_count}); },
            most_rows);
      },
      std::max<size_t>(most_rows / rows, 1));
  return pieces;
}

View inputs_of(const Piece& piece, View in) {
  in.data = in.at(0, piece.first_head);
  in.heads = piece.heads;
  return in;
}

View outputs_of(const Piece& piece, View out) {
  return inputs_of(piece, out).part(piece.first_row, piece.rows);
}

}  // namespace

Multiplier::Multiplier(Device& device, const BackendOptions& options, const GpuOptions& gpu)
    : device_(device),
      is_exact_(options.is_exact),
      resident_layers_(options.is_streamed ? 0 : gpu.resident_layers),
      workers_(options.threads),
      uploader_(device.stream(), std::min(kSmallTransferBytes, gpu.transfer_bytes)),
      blas_(device.stream(), options.is_exact),
      cache_(device, limits_of(device, options, gpu), gpu.transfer_bytes,
             options.is_streamed ? WeightCache::Order::kByLayer : WeightCache::Order::kByToken),
      piece_bytes_(
          std::clamp(cache_.reserve_bytes() / 4, gpu.transfer_bytes, 8 * gpu.transfer_bytes)) {}

// What is read for a buffer may take as much again on its way there.
uint64_t Multiplier::host_bytes() const {
  return 2 * (cache_.most_pinned_bytes() + uploader_.most_pinned_bytes());
}

Matrices Multiplier::describe(const CudaWeight& weight, size_t rows) {
  MatrixType type{weight.host.codec().gguf_id};
  if (const WordCodebook* codebook = word_codebook(weight.host.codec())) {
    std::shared_ptr<WordCodebook>& copy = codebooks_[codebook];
    if (!copy) copy = upload(std::span(codebook, 1));
    type.codebook = copy.get();
  }
  return {type, rows, weight.host.tensor().columns(), weight.row_bytes()};
}

void Multiplier::send_bytes(Bytes from, Uploader& uploader, uint8_t* to) {
  uploader.send(
      from.size(), 1,
      [&](uint64_t done, MutableBytes out) {
        workers_.run(divide_up(out.size(), kTaskBytes), 1, [&](size_t task) {
          const size_t at = task * kTaskBytes;
          std::memcpy(&out[at], &from[done + at], std::min(kTaskBytes, out.size() - at));
        });
      },
      to);
}

void Multiplier::send_rows(const CudaWeight& weight, size_t first, size_t count, Uploader& uploader,
                           uint8_t* to) {
  const uint64_t row_bytes = weight.row_bytes();
  const size_t task_rows = divide_up(kTaskBytes, row_bytes);
  uploader.send(
      count, row_bytes,
      [&](uint64_t done, MutableBytes out) {
        const size_t rows = out.size() / row_bytes;
        workers_.run(divide_up(rows, task_rows), 1, [&](size_t task) {
          const size_t row = task * task_rows;
          weight.host.read(weight.host.tensor().whole().with_rows(first + done + row,
                                                                  std::min(task_rows, rows - row)),
                           weight.host.codec(), out.subspan(row * row_bytes));
        });
      },
      to);
}

// The head counts as one more layer.
void Multiplier::enter_layer_of(const CudaWeight& weight) {
  const std::optional<uint64_t> named = LayerName(weight.host.name()).layer;
  if (named) layer_count_ = std::max<size_t>(layer_count_, *named + 1);
  const size_t layer = named.value_or(layer_count_);
  if (std::exchange(layer_, layer) != layer) cache_.start_visit();
}

void Multiplier::place(const CudaWeight& weight, size_t heads, size_t rows) {
  weight.is_resident =
      layer_ < resident_layers_ && cache_.has_room_for_resident(heads * rows * weight.row_bytes());
  for (const Piece& piece : cut_into_pieces(
           heads, rows, weight.is_resident ? heads * rows : piece_bytes_ / weight.row_bytes())) {
    weight.parts.emplace_back(piece);
  }
}

void Multiplier::multiply(const CudaWeight& weight, View in, View out) {
  enter_layer_of(weight);
  if (weight.parts.empty()) place(weight, in.heads, out.width);
  for (CudaWeight::Part& part : weight.parts) {
    const Piece& piece = part.piece;
    const size_t rows = piece.heads * piece.rows;
    const auto load = [&](Uploader& uploader, uint8_t* to) {
      send_rows(weight, piece.first_head * out.width + piece.first_row, rows, uploader, to);
    };
    const WeightCache::Claim claim =
        cache_.claim(part.slot, rows * weight.row_bytes(), load,
                     weight.is_resident ? WeightCache::Kind::kResident : WeightCache::Kind::kPiece);
    Matrices matrices = describe(weight, piece.rows);
    matrices.data = claim.data();
    multiply(matrices, inputs_of(piece, in), outputs_of(piece, out));
  }
}

void Multiplier::multiply(const Matrices& matrices, View in, View out) {
  if (in.tokens <= kMostVectorTokens) {
    return multiply_vectors(device_, matrices, is_exact_, in, out);
  }
  for (const Piece& piece :
       cut_into_pieces(in.heads, out.width, kDecodedBytes / kF32.bytes_for(in.width))) {
    const size_t rows = piece.heads * piece.rows;
    const std::shared_ptr<float> decoded = device_.scratch<float>(rows * in.width);
    decode_rows(device_, matrices, piece.first_head * out.width + piece.first_row,
                {decoded.get(), rows, in.width, in.width});
    blas_.multiply(decoded.get(), inputs_of(piece, in), outputs_of(piece, out));
  }
}

void Multiplier::look_up(const CudaWeight& table, std::span<const Token> rows, View out) {
  const uint64_t row_bytes = table.row_bytes();
  const std::shared_ptr<uint8_t> stored = device_.allocate<uint8_t>(rows.size() * row_bytes);
  uploader_.send(
      rows.size(), row_bytes,
      [&](uint64_t done, MutableBytes to) {
        for (size_t i = 0; i < to.size() / row_bytes; ++i) {
          table.host.read(table.host.tensor().whole().with_rows(rows[done + i], 1),
                          table.host.codec(), to.subspan(i * row_bytes));
        }
      },
      stored.get());
  Matrices matrices = describe(table, rows.size());
  matrices.data = stored.get();
  decode_rows(device_, matrices, 0, out);
}

const float* Multiplier::values_of(const CudaWeight& weight) {
  if (!weight.values) {
    std::vector<float> values(element_count(weight.host.tensor().shape()));
    weight.host.read(weight.host.tensor().whole(), kF32, writable_bytes(std::span(values)));
    weight.values = upload<float>(values);
  }
  return weight.values.get();
}

}  // namespace kconv::gpu
