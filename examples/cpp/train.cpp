// Trains a fedet classifier with nothing but ExecuTorch's Module::execute.
//
//     train MODEL.pte X.bin Y.bin EPOCHS WEIGHTS.safetensors
//
// X.bin holds the rows as float32 and Y.bin their labels as int64, as NumPy's tofile writes them.
// docs/formats.md describes the methods.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using executorch::aten::Tensor;
using executorch::runtime::EValue;
using nlohmann::json;
namespace et = executorch::extension;

constexpr double kRate = 0.05, kMomentum = 0.9;

void require(bool holds, const std::string& problem) {
  if (!holds) {
    std::cerr << problem << "\n";
    std::exit(1);
  }
}

// The results live in the method's own memory, until its next call.
std::vector<EValue> run(et::Module& module, const char* method, const std::vector<EValue>& inputs) {
  auto result = module.execute(method, inputs);
  require(result.ok(), std::string("ExecuTorch cannot run ") + method + ".");
  return std::move(*result);
}

template <typename T>
std::vector<T> read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.good(), "Cannot read " + path + ".");
  std::vector<T> values(std::filesystem::file_size(path) / sizeof(T));
  file.read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

void write(const std::string& path, const std::map<std::string, Tensor>& state) {
  json header;
  std::string data;
  for (const auto& [name, tensor] : state) {
    header[name] = {
        {"dtype", tensor.scalar_type() == ScalarType::Long ? "I64" : "F32"},
        {"shape", std::vector<SizesType>(tensor.sizes().begin(), tensor.sizes().end())},
        {"data_offsets", {data.size(), data.size() + tensor.nbytes()}}};
    data.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
  const uint64_t length = header.dump().size();
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << header << data << std::flush;
  require(file.good(), "Cannot write " + path + ".");
}

int main(int argc, char** argv) {
  require(argc == 6, "Usage: train MODEL.pte X.bin Y.bin EPOCHS WEIGHTS.safetensors");
  et::Module module(argv[1]);
  const json manifest = json::parse(run(module, "fedet_manifest", {})[0].toString());
  const json& inputs = manifest["inputs"];
  require(manifest["format"] == 3 && manifest["base"].is_null() && inputs.size() == 2 &&
              inputs[0]["dtype"] == "float32" && inputs[0]["lengths"].is_null() &&
              inputs[1]["dtype"] == "int64" && inputs[1]["shape"].size() == 1,
          "This host takes a program of format 3 with no base, one float32 input of a fixed shape, "
          "and a label for each row.");
  std::vector<std::string> parameter_names, buffer_names;
  for (const json& tensor : manifest["state"]) {
    require(tensor["dtype"] == "float32" || tensor["dtype"] == "int64", "A buffer has a rare dtype.");
    (tensor["trainable"] ? parameter_names : buffer_names).push_back(tensor["name"]);
  }
  const int batch_size = manifest["batch_size"], min_rows = manifest["min_rows"];
  const int parameters = parameter_names.size(), epochs = std::atoi(argv[4]);
  std::vector<SizesType> shape = inputs[0]["shape"];
  const size_t width = std::accumulate(shape.begin() + 1, shape.end(), 1, std::multiplies());
  auto x = read<float>(argv[2]);
  auto y = read<int64_t>(argv[3]);
  const int examples = y.size();
  require(x.size() == examples * width, "X.bin does not have one row for each label.");
  require(examples >= min_rows && epochs > 0, "There is nothing to train on.");

  std::vector<et::TensorPtr> buffers, velocities;
  for (const EValue& first : run(module, "fedet_buffers", {})) {
    buffers.push_back(et::clone_tensor_ptr(first.toTensor()));
  }
  std::mt19937 random(0);
  std::vector<EValue> results;
  double step = 0;
  for (int epoch = 1; epoch <= epochs; epoch++) {
    for (int start = 0; examples - start >= min_rows; start += batch_size) {
      const int rows = shape[0] = std::min(batch_size, examples - start);
      std::vector<et::TensorPtr> batch = {et::from_blob(&x[start * width], shape),
                                          et::from_blob(&y[start], {rows}, ScalarType::Long)};
      batch.insert(batch.end(), buffers.begin(), buffers.end());
      for (const json& noise : manifest["noise"]) {
        std::vector<float> values(noise["counts"][rows - 1].get<int>());
        const bool is_uniform = noise["distribution"] == "uniform";
        for (float& value : values) {
          value = is_uniform ? (random() >> 8) * 0x1p-24f : std::normal_distribution<float>()(random);
        }
        batch.push_back(et::make_tensor_ptr(std::move(values)));
      }
      results = run(module, "forward", std::vector<EValue>(batch.begin(), batch.end()));
      require(std::isfinite(*results[0].toTensor().const_data_ptr<float>()), "The loss is not finite.");

      // The results end with the new buffers, the gradients and the parameters.
      const auto weights = results.end() - parameters, gradients = weights - parameters;
      for (size_t i = 0; i < buffers.size(); i++) {
        buffers[i] = et::clone_tensor_ptr((gradients - buffers.size())[i].toTensor());
      }
      for (int i = velocities.size(); i < parameters; i++) {
        velocities.push_back(et::zeros_like(et::make_tensor_ptr(weights[i].toTensor())));
      }
      const auto settings = et::make_tensor_ptr(std::vector<double>{++step, kRate, 0, kMomentum, 0, 0});
      std::vector<EValue> update = {settings};
      update.insert(update.end(), weights, results.end());
      update.insert(update.end(), gradients, weights);
      update.insert(update.end(), velocities.begin(), velocities.end());
      run(module, "fedet_sgd", update);
    }
    std::cout << "epoch " << epoch << ": last loss " << *results[0].toTensor().const_data_ptr<float>() << "\n";
  }

  std::map<std::string, Tensor> state;
  for (int i = 0; i < parameters; i++) {
    state.emplace(parameter_names[i], (results.end() - parameters)[i].toTensor());
  }
  for (size_t i = 0; i < buffers.size(); i++) {
    state.emplace(buffer_names[i], *buffers[i]);
  }
  write(argv[5], state);
}
