// A CUDA device for torch's CPU build: its memory is the host's, its kernels are the CPU's, and they run at once.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <bit>

#include "order.h"

namespace gpu {
using at::Tensor;
using c10::Device;
using c10::kCUDA;
using c10::Stream;
using Lock = std::lock_guard<std::recursive_mutex>;

// Objects made with `new` are never destroyed, because tensors and threads outlive static destructors.
constexpr int MAX_GPUS = 16;
Order& order = *new Order;
py::object& python = *new py::object;  // the module simulator.py
int gpu_count;
int sync_mode;  // as in torch.cuda.set_sync_debug_mode: 0 is silent, 1 warns and 2 raises
int64_t live[MAX_GPUS], peak[MAX_GPUS];
int64_t capacity;
int64_t pinned_bytes;
int64_t waits, allocations;
std::optional<int64_t> failing_allocation;  // the value that `allocations` will have when one fails
thread_local bool is_bookkeeping;           // what a real GPU would not do is neither counted nor made to fail
std::atomic<int64_t> streams_made;
thread_local int device;
thread_local int64_t stream_ids[MAX_GPUS];
std::unordered_set<std::string>& kernels = *new std::unordered_set<std::string>{"aten::copy_"};

Stream stream_on(int index) { return Stream(Stream::UNSAFE, Device(kCUDA, index), stream_ids[index]); }
int index_of(Device given) { return given.has_index() ? given.index() : device; }

void count_wait() {
  if (!is_bookkeeping) ++waits;
}

// Call it outside the lock, since another thread may hold the GIL and want the lock.
void report() {
  std::vector<std::string> races;
  {
    Lock lock(order.lock);
    races.swap(order.races);
  }
  if (races.empty() || !Py_IsInitialized()) return;
  py::gil_scoped_acquire gil;
  py::error_scope keep;
  for (auto& race : races) python.attr("report")(race);
}

// `flagged` says whether torch's sync debug mode sees this kind of wait.
void wait_for(Stream stream, const char* why, bool flagged = true) {
  TORCH_CHECK(!flagged || sync_mode != 2, "called a synchronizing CUDA operation (", why, ")");
  if (flagged && sync_mode) TORCH_WARN("called a synchronizing CUDA operation (", why, ")");
  Lock lock(order.lock);
  count_wait();
  size_t number = order.number(stream);
  merge(order.host, order.clocks[number]);
}

// Memory.

constexpr size_t ALIGNMENT = 512;  // that of torch's CUDA allocator
size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

void release(void* pointer) {
  if (!pointer) return;
  {
    Lock lock(order.lock);
    Block block = std::move(order.blocks.extract((char*)pointer).mapped());
    order.release(block);
    if (block.device == PINNED) {
      pinned_bytes -= block.bytes;
    } else {
      live[block.device] -= block.bytes;
    }
  }
  std::free(pointer);
  report();
}

std::unique_ptr<at::ObserverContext> watch_host(const at::RecordFunction& call);

void add_pinned(char* pointer, size_t bytes) {
  // The callback slows every CPU operator, so it is added only when there is pinned memory to watch.
  static auto once = at::addGlobalCallback(
      at::RecordFunctionCallback(watch_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  Lock lock(order.lock);
  order.blocks[pointer] = {bytes, PINNED, order.number(stream_on(device))};
  pinned_bytes += bytes;
}

char* filled_with_nan(size_t bytes) {
  void* pointer = std::aligned_alloc(ALIGNMENT, aligned(bytes));
  TORCH_CHECK(pointer, "The host has no memory left for the simulated GPU.");
  return (char*)std::memset(pointer, 0xFF, bytes);  // NaN in every floating-point dtype
}

char* allocate_pinned(size_t wanted) {
  size_t bytes = std::bit_ceil(wanted);  // as torch's host allocator rounds
  char* pointer = filled_with_nan(bytes);
  add_pinned(pointer, bytes);
  return pointer;
}

char* allocate_on_gpu(size_t wanted) {
  int64_t bytes = aligned(wanted);
  Lock lock(order.lock);
  bool fits = live[device] + bytes <= capacity;
  if (!is_bookkeeping) {
    if (allocations == failing_allocation) fits = false;
    ++allocations;
  }
  TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", bytes, " bytes beside ",
                   live[device], ".");
  char* pointer = filled_with_nan(bytes);
  size_t stream = order.number(stream_on(device));
  // The caching allocator may hand out memory that earlier launches on this stream still use.
  Use earlier{pointer, pointer + bytes, stream, order.clocks[stream][stream], true, "an earlier owner of its memory"};
  order.blocks[pointer] = {(size_t)bytes, device, stream, {earlier}};
  live[device] += bytes;
  peak[device] = std::max(peak[device], live[device]);
  return pointer;
}

struct Allocator : c10::Allocator {
  bool pinned;
  explicit Allocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t wanted) override {
    Device where = pinned ? Device(c10::kCPU) : Device(kCUDA, device);
    if (!wanted) return {nullptr, nullptr, release, where};
    char* pointer = pinned ? allocate_pinned(wanted) : allocate_on_gpu(wanted);
    return {pointer, pointer, release, where};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
Allocator& on_gpu = *new Allocator(false);
Allocator& on_host = *new Allocator(true);

bool is_pinned(const void* pointer) {
  Lock lock(order.lock);
  Block* block = order.block_of(pointer);
  return block && block->device == PINNED;
}

// Streams and events.

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  bool asked = false;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return Device(kCUDA, device); }
  void setDevice(Device to) const override {
    TORCH_CHECK(to.index() < gpu_count, "CUDA error: invalid device ordinal");
    device = index_of(to);
  }
  void uncheckedSetDevice(Device to) const noexcept override { device = index_of(to); }
  Device exchangeDevice(Device to) const override {
    Device old = getDevice();
    setDevice(to);
    return old;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  Stream getStream(Device on) const override { return stream_on(index_of(on)); }
  Stream getDefaultStream(Device on) const override { return Stream(Stream::DEFAULT, Device(kCUDA, index_of(on))); }
  Stream getNewStream(Device on, int) const override {
    return Stream(Stream::UNSAFE, Device(kCUDA, index_of(on)), ++streams_made);
  }
  Stream getStreamFromGlobalPool(Device on, bool) const override {
    static std::atomic<int> turn;
    return Stream(Stream::UNSAFE, Device(kCUDA, index_of(on)), 1000000 + turn++ % 4);
  }
  Stream exchangeStream(Stream to) const override {
    Stream old = stream_on(to.device_index());
    stream_ids[to.device_index()] = to.id();
    return old;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete (Event*)event; }
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock(order.lock);
    size_t number = order.number(stream);
    if (!*event) *event = new Event;
    *(Event*)*event = {order.clocks[number], std::chrono::steady_clock::now()};
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(order.lock);
    size_t number = order.number(stream);
    if (event) merge(order.clocks[number], ((Event*)event)->clock);
  }
  // The GPU lags behind the host: an event that the host has not waited for is ready only when asked again.
  bool queryEvent(void* given) const override {
    Lock lock(order.lock);
    auto* event = (Event*)given;
    if (!event) return true;
    if (std::exchange(event->asked, true)) merge(order.host, event->clock);
    for (size_t i = 0; i < event->clock.size(); ++i)
      if (at(order.host, i) < event->clock[i]) return false;
    return true;
  }
  void synchronizeEvent(void* event) const override {
    Lock lock(order.lock);
    if (!event) return;
    count_wait();
    merge(order.host, ((Event*)event)->clock);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(((Event*)second)->time - ((Event*)first)->time).count();
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream& stream) const override { wait_for(stream, "a stream's synchronize"); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    wait_for(stream_on(index < 0 ? device : index), "torch.cuda.synchronize");
    {
      py::gil_scoped_acquire gil;
      python.attr("finish_collectives")();
    }
    Lock lock(order.lock);
    for (auto& clock : order.clocks) merge(order.host, clock);
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    Lock lock(order.lock);
    if (Block* block = order.block_of(pointer.get())) block->recorded.insert(order.number(stream));
  }
} guard;

struct Generator : at::CPUGeneratorImpl {
  explicit Generator(int index) : CPUGeneratorImpl(c10::default_rng_seed_val) {
    device_ = Device(kCUDA, index);
    set_current_seed(c10::default_rng_seed_val);
  }
  // As on a real GPU, a seed gives other numbers than on the CPU.
  void set_current_seed(uint64_t seed) override { CPUGeneratorImpl::set_current_seed(seed ^ 0x5eed); }
  uint64_t current_seed() const override { return CPUGeneratorImpl::current_seed() ^ 0x5eed; }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return gpu_count; }
  c10::DeviceIndex deviceCount() const override { return gpu_count; }
  c10::DeviceIndex current_device() const override { return device; }
  c10::DeviceIndex getCurrentDevice() const override { return device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { device = index; }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return index < 0 ? device : std::exchange(device, index);
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  void deviceSynchronize(c10::DeviceIndex index) const override { guard.synchronizeDevice(index); }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  Device getDeviceFromPtr(void*) const override { return Device(kCUDA, device); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &on_host; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &on_gpu; }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index < 0 ? device : index);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    static auto* defaults = new at::Generator[MAX_GPUS];
    index = index < 0 ? device : index;
    if (!defaults[index].defined()) defaults[index] = getNewGenerator(index);
    return defaults[index];
  }
};

// Kernels.

const c10::DispatchKeySet CPU(c10::DispatchKey::CPU), CUDA(c10::DispatchKey::CUDA);

struct Bare {  // nothing above the CPU's kernels sees what a kernel does
  c10::impl::ExcludeDispatchKeyGuard below{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks |
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode, c10::DispatchKey::Tracer})};
  at::DisableRecordFunctionGuard unrecorded;
};

using Storages = std::map<c10::StorageImpl*, c10::Storage>;

// A CPU tensor over the same memory.
Tensor as_host(const Tensor& tensor, Storages& storages) {
  auto* own = tensor.storage().unsafeGetStorageImpl();
  void* base = own->_mutable_data_ptr_no_checks().get();
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(!tensor.numel() || (base && needed <= own->nbytes()),
              "CUDA error: an illegal memory access was encountered");
  auto& storage = storages[own];
  if (!storage)
    storage = c10::Storage({}, own->nbytes(), c10::DataPtr(base, Device(c10::kCPU)), c10::GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor as_host(const Tensor& tensor) {
  Storages storages;
  return as_host(tensor, storages);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> where, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(where.value_or(Device(kCUDA)));
  return at::detail::empty_strided_generic(size, stride, &on_gpu, CUDA, c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> where, std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(where.value_or(Device(kCUDA)));
  return at::detail::empty_generic(size, &on_gpu, CUDA, c10::dtype_or_default(dtype), format);
}

void each_tensor(const c10::IValue& value, const std::function<void(const Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (auto& item : value.toListRef()) each_tensor(item, visit);
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (auto& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// CUDA's elementwise kernels take a number that is a CPU tensor. The scaler's and the fused optimizers' do not.
bool takes_host_scalar(const std::string& name, const c10::Argument& argument) {
  if (is_written(argument) || name.starts_with("aten::_amp")) return false;
  return !name.starts_with("aten::_fused") || argument.name() == "lr";
}

// Runs the CPU's kernel on aliases of the arguments, and enters it as a launch on the current stream.
void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  const std::string& name = schema.name();
  size_t first = stack->size() - schema.arguments().size();
  std::optional<Device> where;
  std::optional<at::Generator> generator;
  std::vector<std::tuple<Tensor, Tensor, bool>> given;  // on the GPU, its alias, and whether it is written
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  bool blocks_host =
      !indexes && (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape));
  Storages storages;
  Bare bare;
  for (size_t i = first; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    auto& argument = schema.arguments()[i - first];
    bool are_indices = indexes && argument.name() == "indices";
    if (value.isDevice()) {
      where = value.toDevice();
      value = Device(c10::kCPU);
    }
    if (value.isGenerator()) {
      generator = value.toGenerator();
      value = c10::IValue();
    }
    if (argument.name() == "half_to_float" && value.toBool()) {     // only CUDA's softmax casts by itself
      (*stack)[first] = (*stack)[first].toTensor().to(at::kFloat);  // an alias by now, so this allocates on the host
      value = false;
    }
    value = map_tensors(value, [&](const Tensor& tensor) {
      blocks_host |= are_indices && (tensor.is_cpu() || (name == "aten::index" && tensor.scalar_type() == at::kBool));
      if (tensor.is_cpu()) {
        TORCH_CHECK(are_indices || (!tensor.dim() && takes_host_scalar(name, argument)),
                    "Expected all tensors to be on the same device, but found at least two devices, cuda and cpu! (",
                    name, ", ", argument.name(), ")");
        return tensor;
      }
      TORCH_CHECK(!where || where == tensor.device(), "Expected all tensors to be on the same device, but found ",
                  *where, " and ", tensor.device(), "! (", name, ")");
      where = tensor.device();
      return std::get<1>(given.emplace_back(tensor, as_host(tensor, storages), is_written(argument)));
    });
  }
  c10::DeviceGuard on(where.value_or(Device(kCUDA)));
  Stream stream = stream_on(device);

  if (op.hasTag(at::Tag::nondeterministic_seeded)) {  // the CPU's kernel borrows the state of the GPU's generator
    TORCH_CHECK(!generator || generator->device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    at::Generator own = generator.value_or(at::detail::getCUDAHooks().getDefaultGenerator(device));
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    Tensor saved = cpu.get_state();
    cpu.set_state(own.get_state());
    auto restore = c10::make_scope_exit([&] {
      own.set_state(cpu.get_state());
      cpu.set_state(saved);
    });
    op.redispatchBoxed(CPU, stack);
  } else {
    op.redispatchBoxed(CPU, stack);
  }

  for (auto& [tensor, alias, written] : given) {
    if (written && alias.sizes() != tensor.sizes()) {  // an `out` argument was resized
      tensor.resize_(alias.sizes());
      Tensor values = alias.clone();
      as_host(tensor).copy_(values);
    }
  }
  std::vector<Tensor> made;
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, alias, written] : given)
        if (result.is_same(alias)) return tensor;
      Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      made.push_back(empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {}));
      as_host(made.back()).copy_(dense);
      return made.back();
    });
  }
  {
    Lock lock(order.lock);
    size_t number = order.number(stream);
    order.launch(number);
    for (auto& [tensor, alias, written] : given) order.use(tensor, number, written, name);
    for (auto& tensor : made) order.use(tensor, number, true, name);
  }
  report();
  if (blocks_host) wait_for(stream, name.c_str());
}

// The CPU's kernels for views and resizing never look at the device.
void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(CPU, stack); }

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_meta() || to.is_same(from) || !to.numel()) return to;
  Bare bare;
  Storages storages;
  (to.is_cuda() ? as_host(to, storages) : to).copy_(from.is_cuda() ? as_host(from, storages) : from);
  const Tensor* host = to.is_cpu() ? &to : from.is_cpu() ? &from : nullptr;
  Stream stream = stream_on(from.is_cuda() ? from.get_device() : to.get_device());
  {
    Lock lock(order.lock);
    size_t number = order.number(stream);
    order.launch(number);
    order.use(from, number, false, "a copy");
    order.use(to, number, true, "a copy");
  }
  report();
  if (!host) {
    if (to.device() != from.device()) wait_for(stream, "a copy between GPUs", false);
  } else if (!non_blocking) {
    wait_for(stream, to.is_cpu() ? "a copy to the host" : "a copy from the host");
  } else if (to.is_cpu() && !is_pinned(to.const_data_ptr())) {  // CUDA cannot leave pageable memory to be filled later
    wait_for(stream, "a copy to the host", false);
  }
  return to;
}

// Holds the CPU's own kernels against copies to and from pinned memory.
std::unique_ptr<at::ObserverContext> watch_host(const at::RecordFunction& call) {
  if (!pinned_bytes || !kernels.count(call.name())) return nullptr;
  std::vector<std::pair<Tensor, size_t>> found;
  bool on_cpu = true;
  for (size_t i = 0; i < call.inputs().size(); ++i)
    each_tensor(call.inputs()[i], [&](const Tensor& tensor) {
      on_cpu &= tensor.is_cpu() && !tensor.key_set().has(c10::DispatchKey::Python);
      if (on_cpu && tensor.has_storage() &&
          is_pinned(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()))
        found.emplace_back(tensor, i);
    });
  if (!on_cpu || found.empty()) return nullptr;
  if (auto schema = call.operator_schema()) {
    Lock lock(order.lock);
    for (auto& [tensor, i] : found) order.use(tensor, std::nullopt, is_written(schema->arguments()[i]), call.name());
  }
  report();
  return nullptr;
}

// NCCL's place. Each call goes on to nccl.py.

using Tensors = std::vector<Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;

struct Held {  // a Python object that any thread may drop
  py::object object;
  ~Held() {
    if (!Py_IsInitialized()) {
      object.release();
      return;
    }
    py::gil_scoped_acquire gil;
    object = py::object();
  }
};

struct Work : c10d::Work {
  Held held;
  Tensors outputs;
  bool wait(std::chrono::milliseconds timeout) override {
    py::gil_scoped_acquire gil;
    held.object.attr("wait")(timeout.count() > 0);
    return true;
  }
  void synchronize() override { wait(std::chrono::milliseconds(0)); }
  bool isCompleted() override {
    py::gil_scoped_acquire gil;
    return held.object.attr("is_completed")().cast<bool>();
  }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto stream = [&] {
      py::gil_scoped_acquire gil;
      return held.object.attr("for_future")().cast<Stream>();
    }();
    c10::StreamGuard on(stream);
    auto future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector<Device>{stream.device()});
    future->markCompleted(outputs);
    return future;
  }
};

struct Nccl : c10d::Backend {
  Held held;
  Nccl(int rank, int size, py::object communicator) : Backend(rank, size) { held.object = communicator; }

  template <class... More>
  Handle call(const char* kind, const Tensors& outputs, const Tensors& inputs, bool async, More... more) {
    auto work = c10::make_intrusive<Work>();
    work->outputs = outputs;
    py::gil_scoped_acquire gil;
    work->held.object = held.object.attr("launch")(kind, outputs, inputs, async, more...);
    return async ? work : nullptr;
  }
  template <class... More>
  void tell(const char* what, More... more) {
    py::gil_scoped_acquire gil;
    held.object.attr(what)(more...);
  }
  static int kind(const c10d::ReduceOp& op) { return op.op_; }

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
  void setTimeout(std::chrono::milliseconds timeout) override { tell("set_timeout", timeout); }
  void abort() override { tell("abort"); }
  void shutdown() override { tell("shutdown"); }
  Handle broadcast(Tensors& all, const c10d::BroadcastOptions& o) override {
    return call("broadcast", all, all, o.asyncOp, o.rootRank);
  }
  Handle allreduce(Tensors& all, const c10d::AllreduceOptions& o) override {
    return call("all_reduce", all, all, o.asyncOp, kind(o.reduceOp));
  }
  Handle allreduce_coalesced(Tensors& all, const c10d::AllreduceCoalescedOptions& o) override {
    return call("all_reduce", all, all, o.asyncOp, kind(o.reduceOp));
  }
  Handle reduce(Tensors& all, const c10d::ReduceOptions& o) override {
    return call("reduce", all, all, o.asyncOp, kind(o.reduceOp), o.rootRank);
  }
  Handle allgather(std::vector<Tensors>& out, Tensors& in, const c10d::AllgatherOptions& o) override {
    return call("all_gather_list", out[0], in, o.asyncOp);
  }
  Handle _allgather_base(Tensor& out, Tensor& in, const c10d::AllgatherOptions& o) override {
    return call("all_gather", {out}, {in}, o.asyncOp);
  }
  Handle allgather_into_tensor_coalesced(Tensors& out, Tensors& in, const c10d::AllgatherOptions& o) override {
    return call("all_gather", out, in, o.asyncOp);
  }
  Handle _reduce_scatter_base(Tensor& out, Tensor& in, const c10d::ReduceScatterOptions& o) override {
    return call("reduce_scatter", {out}, {in}, o.asyncOp, kind(o.reduceOp));
  }
  Handle reduce_scatter_tensor_coalesced(Tensors& out, Tensors& in, const c10d::ReduceScatterOptions& o) override {
    return call("reduce_scatter", out, in, o.asyncOp, kind(o.reduceOp));
  }
  Handle alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& outs, std::vector<int64_t>& ins,
                       const c10d::AllToAllOptions& o) override {
    return call("all_to_all", {out}, {in}, o.asyncOp, outs, ins);
  }
  Handle gather(std::vector<Tensors>& out, Tensors& in, const c10d::GatherOptions& o) override {
    return call("all_gather_list", out.empty() ? Tensors() : out[0], in, o.asyncOp);
  }
  Handle scatter(Tensors& out, std::vector<Tensors>& in, const c10d::ScatterOptions& o) override {
    return call("scatter", out, in.empty() ? Tensors() : in[0], o.asyncOp, o.rootRank);
  }
  Handle send(Tensors& all, int peer, int) override { return call("send", {}, all, true, peer); }
  Handle recv(Tensors& all, int peer, int) override { return call("recv", all, {}, true, peer); }
  Handle barrier(const c10d::BarrierOptions& o) override { return call("barrier", {}, {}, o.asyncOp); }
};

struct Timer : c10d::Timer {  // DDP wants one
  explicit Timer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void install(py::object module, int gpus, const std::vector<std::string>& computing,
             const std::vector<std::string>& views) {
  python = module;
  gpu_count = gpus;
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch chose its hooks on import
  c10::impl::registerDeviceGuard(kCUDA, &guard);
  c10::SetAllocator(kCUDA, &on_gpu);
  c10d::TimerRegistry()->Register(kCUDA, [](Device on) { return std::make_unique<Timer>(on); });
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : computing) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_kernel>());
    kernels.insert("aten::" + name.substr(0, name.find('.')));
  }
  for (auto& name : views) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_view>());
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("record_stream",
               [](Tensor& tensor, Stream stream) { guard.recordDataPtrOnStream(tensor.storage().data_ptr(), stream); });
}

PYBIND11_MODULE(simulated_gpu, m) {
  m.def("install", install);
  m.def("as_host", py::overload_cast<const Tensor&>(as_host));
  m.def("use", [](const Tensors& outputs, const Tensors& inputs, Stream stream, const std::string& name) {
    {
      Lock lock(order.lock);
      size_t number = order.number(stream);
      order.launch(number);
      for (auto& tensor : inputs) order.use(tensor, number, false, name);
      for (auto& tensor : outputs) order.use(tensor, number, true, name);
    }
    report();
  });
  m.def("resize", [](const Tensor& over, size_t bytes) {
    auto* storage = over.storage().unsafeGetStorageImpl();
    c10::DeviceGuard on(over.device());
    auto memory = on_gpu.allocate(bytes);
    if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(memory.get(), storage->data(), kept);
    storage->set_data_ptr_noswap(std::move(memory));
    storage->set_nbytes(bytes);
  });
  m.def("default_generator", [](int index) { return at::detail::getCUDAHooks().getDefaultGenerator(index); });
  m.def("get_device", [] { return device; });
  m.def("set_device", [](int index) { guard.setDevice(Device(kCUDA, index)); });
  m.def("stream_id", [](int index) { return stream_ids[index]; });
  m.def("set_stream", [](int index, int64_t id) {
    device = index;
    stream_ids[index] = id;
  });
  m.def("synchronize", [] { guard.synchronizeDevice(device); });
  m.def("live_bytes", [](int index) { return live[index]; });
  m.def("peak_bytes", [](int index) { return peak[index]; });
  m.def("pinned_bytes", [] { return pinned_bytes; });
  m.def("pin", [](uintptr_t address, size_t bytes) { add_pinned((char*)address, bytes); });
  m.def("unpin", [](uintptr_t address) {
    Lock lock(order.lock);
    pinned_bytes -= order.blocks.at((char*)address).bytes;
    order.blocks.erase((char*)address);
  });
  m.def("reset_peak", [](int index) { peak[index] = live[index]; });
  m.def("set_capacity", [](int64_t bytes) { capacity = bytes; });
  m.def("set_sync_mode", [](int mode) { sync_mode = mode; });
  m.def("sync_mode", [] { return sync_mode; });
  m.def("waits", [] { return waits; });
  m.def("allocations", [] { return allocations; });
  m.def("set_failing_allocation", [](std::optional<int64_t> number) { failing_allocation = number; });
  m.def("exchange_bookkeeping", [](bool value) { return std::exchange(is_bookkeeping, value); });
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(m, "Nccl").def(py::init<int, int, py::object>());
}

}  // namespace gpu
