// The driver calls that native/cuda.py makes, done at once on the CPU. NVIDIA's own header gives
// them their symbols, types and constants.
#include <cuda.h>
#include <dlfcn.h>
#include <sched.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>

// The device sees host memory at another address.
constexpr CUdeviceptr kShift = CUdeviceptr{1} << 50;
static uintptr_t start, end;
static const CUstream kStream = reinterpret_cast<CUstream>(uintptr_t{0x7abc00000010});

static CUresult check(CUstream stream, CUdeviceptr word) {
  if (stream == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return stream == kStream && start <= word - kShift && word - kShift < end
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

static std::atomic<uint32_t>& at(CUdeviceptr word) {
  return *reinterpret_cast<std::atomic<uint32_t>*>(word - kShift);
}

// cuda.bindings finds every call through this.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* memory, size_t size, unsigned flags) {
  if (start || flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
    return CUDA_ERROR_INVALID_VALUE;
  start = reinterpret_cast<uintptr_t>(memory), end = start + size;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* memory) {
  if (reinterpret_cast<uintptr_t>(memory) != start) return CUDA_ERROR_INVALID_VALUE;
  start = end = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned flags) {
  *address = reinterpret_cast<uintptr_t>(memory) + kShift;
  return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  if (flags != CU_STREAM_WRITE_VALUE_DEFAULT) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult error = check(stream, word)) return error;
  at(word) = value;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_EQ) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult error = check(stream, word)) return error;
  while (at(word) != value) sched_yield();
  return CUDA_SUCCESS;
}

// A wrapper around the extension's function might take the GIL, or not survive a replay.
CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* argument) {
  Dl_info where;
  if (!dladdr(reinterpret_cast<void*>(function), &where) ||
      !std::strstr(where.dli_fname, "/cpu_ext."))
    return CUDA_ERROR_INVALID_VALUE;
  function(argument);
  return CUDA_SUCCESS;
}
