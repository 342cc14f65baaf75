// Calls any operator of torch on fixed memory. `operators.py` writes the words that this reads.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

namespace {

enum Kind { kNone, kInteger, kFloat, kBool, kString, kDevice, kTensor, kList };

struct Reader {
  const int64_t* word;

  const char* text() { return reinterpret_cast<const char*>(*word++); }

  c10::IValue value(c10::TypePtr type) {
    switch (*word++) {
      case kInteger: return *word++;
      case kBool: return *word++ != 0;
      case kString: return std::string(text());
      case kDevice: return c10::Device(c10::kCPU);
      case kFloat: {
        double number;
        std::memcpy(&number, word++, sizeof number);
        return number;
      }
      case kTensor: {
        void* data = reinterpret_cast<void*>(*word++);
        const auto dtype = static_cast<c10::ScalarType>(*word++);
        const size_t axes = *word++;
        const c10::IntArrayRef sizes(word, axes), strides(word + axes, axes);
        word += 2 * axes;
        return at::from_blob(data, sizes, strides, at::TensorOptions(dtype));
      }
      case kList: {
        if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
        c10::impl::GenericList items(type->containedType(0));
        for (int64_t left = *word++; left > 0; --left) items.push_back(value(items.elementType()));
        return items;
      }
      default: return {};
    }
  }
};

void store(const c10::IValue& place, const c10::IValue& result) {
  if (place.isTensor()) place.toTensor().copy_(result.toTensor());
  for (size_t k = 0; place.isList() && k < place.toListRef().size(); ++k) {
    store(place.toListRef()[k], result.toListRef()[k]);
  }
}

}  // namespace

// name, overload, the arguments, then the place of each result
extern "C" void call_operator(const int64_t* words) {
  Reader reader{words};
  const char *name = reader.text(), *overload = reader.text();
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  torch::jit::Stack stack;
  for (const auto& argument : handle.schema().arguments()) {
    stack.push_back(reader.value(argument.type()));
  }
  handle.callBoxed(stack);
  for (size_t k = 0; k < stack.size(); ++k) {
    store(reader.value(handle.schema().returns()[k].type()), stack[k]);
  }
}
