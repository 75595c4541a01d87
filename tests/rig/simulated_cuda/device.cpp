// A "cuda" device for a CPU-only torch: host memory under the real CUDA dispatch key.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <list>
#include <thread>

#include "timeline.h"

using namespace at;

namespace {

const Device DEVICE(kCUDA, 0);
const DispatchKeySet KEYS(DispatchKey::CUDA);
// Never destroyed: tensors are still freed while the process exits.
Timeline& timeline = *new Timeline;
thread_local int current = 0;
// Inside an operator, whose copies to the CPU and back are not the job's.
thread_local int emulating = 0;
using Locked = std::lock_guard<std::recursive_mutex>;

// A copy to the host arrives only when its stream gets there.
struct Transfer {
  double time;
  Tensor to, values;
};
std::list<Transfer>& transfers = *new std::list<Transfer>;
// Copies to the host take turns, whatever their streams.
double link_busy_until = 0;
// After an error nothing more is done, and each question about the device raises.
bool has_failed = false;
bool syncs_are_errors = false;

}  // namespace

// What device.py calls.
extern "C" {

long launches = 0, copies = 0, syncs = 0, events = 0;

int current_stream() { return current; }
void set_stream(int stream) { current = stream; }

void deliver() {
  Locked locked(timeline.lock);
  double time = now();
  transfers.remove_if([&](Transfer& each) {
    if (has_failed || each.time > time) return false;
    std::memcpy(each.to.data_ptr(), each.values.data_ptr(), each.to.nbytes());
    return true;
  });
}

void forbid_syncs(bool forbidden) { syncs_are_errors = forbidden; }

void fail() {
  deliver();
  has_failed = true;
}

void occupy(double seconds) {
  Locked locked(timeline.lock);
  timeline.queue_on(current).time += seconds;
}

void occupy_link(double seconds) { link_busy_until = std::max(link_busy_until, now()) + seconds; }

void touch(uintptr_t address, size_t bytes, bool writes) {
  Locked locked(timeline.lock);
  timeline.touch(current, address, bytes, writes);
}

Mark* new_mark(int stream) {
  Locked locked(timeline.lock);
  return new Mark(timeline.queue_on(stream));
}

void free_mark(Mark* mark) { delete mark; }
double time_of(Mark* mark) { return mark->time; }

void stream_waits(int stream, Mark* mark) {
  Locked locked(timeline.lock);
  timeline.streams[stream].follow(*mark);
}

void host_waits(Mark* mark) {
  syncs++;
  std::this_thread::sleep_for(std::chrono::duration<double>(mark->time - now()));
  Locked locked(timeline.lock);
  timeline.host.follow(*mark);
  deliver();
}

// -1 stands for all streams.
void synchronize(int stream) {
  Mark last;
  {
    Locked locked(timeline.lock);
    for (int each = 0; each < STREAMS; each++)
      if (stream < 0 || each == stream) last.follow(timeline.streams[each]);
  }
  host_waits(&last);
}

const char* races() { return timeline.races.c_str(); }
}

namespace {

struct Memory : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* address = bytes ? aligned_alloc(512, (bytes + 511) / 512 * 512) : nullptr;
    Locked locked(timeline.lock);
    if (address) timeline.blocks[uintptr_t(address)] = Block{bytes, current};
    return {address, address, release, DEVICE};
  }
  static void release(void* address) {
    Locked locked(timeline.lock);
    timeline.release(uintptr_t(address));
    free(address);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} memory;

}  // namespace

extern "C" void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  auto other = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(other.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(other));
  storage->set_nbytes(bytes);
}

namespace {

Stream stream_of(int id) { return Stream(Stream::UNSAFE, DEVICE, id); }

// Through this the autograd engine runs each node on the stream of its forward pass.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  Device getDevice() const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Stream getStream(Device) const override { return stream_of(current); }
  Stream getDefaultStream(Device) const override { return stream_of(0); }
  Stream getNewStream(Device, int) const override { return stream_of(current); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return stream_of(current); }
  Stream exchangeStream(Stream next) const override { return stream_of(std::exchange(current, next.id())); }
  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    free_mark(static_cast<Mark*>(std::exchange(*event, new_mark(stream.id()))));
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { free_mark(static_cast<Mark*>(event)); }
  void block(void* event, const Stream& stream) const override {
    if (event) stream_waits(stream.id(), static_cast<Mark*>(event));
  }
  bool queryEvent(void* event) const override { return !event || static_cast<Mark*>(event)->time <= now(); }
  bool queryStream(const Stream& stream) const override { return timeline.streams[stream.id()].time <= now(); }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream.id()); }
  void synchronizeEvent(void* event) const override { host_waits(static_cast<Mark*>(event)); }
  void synchronizeDevice(const DeviceIndex) const override { synchronize(-1); }
};

void wait_for_stream() {
  TORCH_CHECK(!syncs_are_errors, "called a synchronizing CUDA operation");
  synchronize(current);
}

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor, bool writes) {
  if (!tensor.is_cuda()) return tensor;
  size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  touch(uintptr_t(tensor.data_ptr()), bytes, writes);
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
}

Tensor make_empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                  std::optional<Device>, std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                    std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, KEYS, c10::dtype_or_default(dtype));
}

Tensor copy_now(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_host(to, true).copy_(on_host(from, false));
  return to;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  bool crosses = !emulating && to.is_cuda() != from.is_cuda();
  if (!emulating) (crosses ? copies : launches)++;
  if (crosses && from.is_cuda() && to.numel()) {
    Tensor values = to.new_empty(to.sizes()).copy_(on_host(from, false));
    Locked locked(timeline.lock);
    Mark& stream = timeline.queue_on(current);
    stream.time = std::max(stream.time, link_busy_until);
    if (non_blocking && to.is_contiguous()) {
      transfers.push_back({stream.time, to, values});
      deliver();
      return to;
    }
  }
  if (crosses && !non_blocking) wait_for_stream();
  copy_now(from, to, false);
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_sizes_contiguous(sizes);
  size_t bytes = (inner->numel() + inner->storage_offset()) * tensor.itemsize();
  auto* storage = inner->storage().unsafeGetStorageImpl();
  if (bytes > storage->nbytes()) resize_storage(storage, bytes);
  return tensor;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy_now(from, resize(to, from.sizes(), {}), false);
}

Scalar item(const Tensor& tensor) {
  wait_for_stream();
  return on_host(tensor, false).item();
}

void record_stream(Tensor& tensor, Stream stream) {
  Locked locked(timeline.lock);
  if (Block* block = timeline.block_at(uintptr_t(tensor.data_ptr()))) block->recorded |= 1ULL << stream.id();
}

void emulate(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  launches += !emulating;
  emulating++;
  auto done = c10::make_scope_exit([] { emulating--; });
  at::native::cpu_fallback(op, stack);
}

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &memory)
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_now);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&emulate>()); }
