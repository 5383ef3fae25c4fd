// Lists a model's tensors, or prints rows of one as floats.
#include <kconv/model_reader.h>

#include <iostream>
#include <limits>

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 5) {
    std::cerr << "usage: read_rows MODEL [TENSOR FIRST_ROW ROW_COUNT]\n";
    return 2;
  }
  const kconv::ModelReader model(argv[1]);
  if (argc == 2) {
    for (const kconv::TensorInfo& tensor : model.tensors()) {
      std::cout << tensor.name << ": " << tensor.row_count << " x " << tensor.column_count << ", "
                << tensor.encoding << '\n';
    }
    return 0;
  }

  const uint64_t columns = model.tensor(argv[2]).column_count;
  const std::vector<float> values =
      model.read_rows(argv[2], std::stoull(argv[3]), std::stoull(argv[4]));
  std::cout.precision(std::numeric_limits<float>::max_digits10);
  for (size_t i = 0; i < values.size(); ++i) {
    std::cout << values[i] << ((i + 1) % columns == 0 ? '\n' : ' ');
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "read_rows: " << error.what() << '\n';
  return 1;
}
