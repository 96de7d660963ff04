// A gate stands in front of a router in PyTorch's dispatcher. It sends a call straight to ATen, without entering Python,
// unless the layouts of the call's tensors are those of a case that has a kernel. gate.py builds and drives it.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/avg_pool2d_backward_ops.h>
#include <ATen/ops/avg_pool2d_ops.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/max_pool2d_with_indices_backward_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>

#include <atomic>
#include <unordered_set>

namespace {

uint64_t mixed(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3; }

// `layout_hash` in gate.py must give the same. A collision only costs a detour, since the router compares whole calls.
uint64_t layout_hash(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number() || tensor.layout() != c10::kStrided ||
      tensor.is_nested()) {
    return 0;
  }
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  uint64_t hash = tensor.element_size();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    hash = mixed(mixed(hash, sizes[dim]), sizes[dim] > 1 ? strides[dim] : 0);
  }
  return hash;
}

uint64_t layout_hash(const std::optional<at::Tensor>& tensor) { return tensor ? layout_hash(*tensor) : 0; }

uint64_t layout_hash(const c10::IValue& value) {
  uint64_t hash = value.isTensor() ? layout_hash(value.toTensor()) : 0;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) hash += layout_hash(item);
  }
  return hash;
}

template <class NoTensor>
uint64_t layout_hash(const NoTensor&) {
  return 0;
}

struct State {
  c10::SafeKernelFunction stock;
  std::optional<c10::SafeKernelFunction> router;
  std::unordered_set<uint64_t> hashes;
  std::atomic<uint64_t> passed{0};

  explicit State(c10::SafeKernelFunction stock) : stock(std::move(stock)) {}

  const c10::SafeKernelFunction& destination(uint64_t hash) {
    if (hashes.count(hash)) return *router;
    passed.fetch_add(1, std::memory_order_relaxed);
    return stock;
  }
};

struct BoxedKernel final : c10::OperatorKernel {
  std::shared_ptr<State> state;

  explicit BoxedKernel(std::shared_ptr<State> state) : state(std::move(state)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    uint64_t hash = 0;
    for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) hash += layout_hash(value);
    state->destination(hash).callBoxed(op, keys, stack);
  }
};

template <class Signature>
struct UnboxedKernel;

template <class Result, class... Args>
struct UnboxedKernel<Result(Args...)> final : c10::OperatorKernel {
  std::shared_ptr<State> state;

  explicit UnboxedKernel(std::shared_ptr<State> state) : state(std::move(state)) {}

  Result operator()(c10::DispatchKeySet keys, Args... args) {
    const auto& to = state->destination((layout_hash(args) + ...));
    // PyTorch offers only a boxed call here. `kernel_` is private, which is why this is built without access control.
    return to.kernel_.template call<Result, Args...>(to.opHandle(), keys, std::forward<Args>(args)...);
  }
};

// Boxing allocates each list of sizes, so operators that have three or more get a kernel of their own signature.
template <class Op, class... Others>
c10::KernelFunction kernel_for(const c10::OperatorName& name, const std::shared_ptr<State>& state) {
  if (name.name == Op::name && name.overload_name == Op::overload_name) {
    using Kernel = UnboxedKernel<typename Op::schema>;
    return c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(std::make_unique<Kernel>(state));
  }
  if constexpr (sizeof...(Others) > 0) {
    return kernel_for<Others...>(name, state);
  } else {
    return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(state));
  }
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

struct Gate {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  std::shared_ptr<State> state;
  std::optional<c10::RegistrationHandleRAII> registration;
};

}  // namespace

extern "C" {

// Comes before the router is registered, while the dispatcher still has ATen's kernel.
Gate* gate_new(const char* name, const char* overload, bool is_cuda) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  return new Gate{op, key, std::make_shared<State>(op.getComputedKernelForDispatchKey(key)), std::nullopt};
}

// Comes after it.
void gate_open(Gate* gate, const uint64_t* hashes, size_t count) {
  gate->state->router = gate->op.getComputedKernelForDispatchKey(gate->key);
  gate->state->hashes.insert(hashes, hashes + count);
  using namespace at::_ops;
  auto kernel = kernel_for<convolution, convolution_backward, max_pool2d_with_indices, max_pool2d_with_indices_backward,
                           avg_pool2d, avg_pool2d_backward>(gate->op.operator_name(), gate->state);
  // PyTorch would warn that this overrides the router, and Python's filters do not reach here.
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  gate->registration = c10::Dispatcher::singleton().registerImpl(
      gate->op.operator_name(), gate->key, std::move(kernel), std::nullopt, nullptr, "opgauge's gate");
}

uint64_t gate_passed(const Gate* gate) { return gate->state->passed.load(); }

void gate_delete(Gate* gate) { delete gate; }
}
