// The symbols of libcuda that the product and Triton call. NVIDIA's own header gives them their
// names, types and constants; driver.py does the work.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <string>

CUresult (*stand_in)(const char* method, const uint64_t* arguments, int count, uint64_t* result);

template <class Result, class... Arguments>
static CUresult ask(Result* out, const char* method, Arguments... given) {
  uint64_t result = 0, arguments[] = {uint64_t(given)..., 0};
  const CUresult code = stand_in(method, arguments, sizeof...(given), &result);
  if (out) *out = Result(result);
  return code;
}

template <class... Arguments>
static CUresult call(const char* method, Arguments... given) {
  return ask<int>(nullptr, method, given...);
}

#define REQUIRE(condition) \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE

// cuda.bindings finds every call through this.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "refused by the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return ask(context, "current_context"); }
CUresult cuCtxPushCurrent(CUcontext context) { return call("push_context", context); }
CUresult cuCtxPopCurrent(CUcontext* context) { return ask(context, "pop_context"); }
CUresult cuCtxSynchronize() { return call("synchronize"); }

CUresult cuMemHostRegister(void* memory, size_t size, unsigned flags) {
  const unsigned read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
  REQUIRE(size &&
          flags - read_only == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
  return call("register", memory, size, read_only);
}
CUresult cuMemHostUnregister(void* memory) { return call("unregister", memory); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned flags) {
  REQUIRE(!flags);
  return ask(address, "device_pointer", memory);
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
  return ask(static_cast<CUdeviceptr*>(value), "device_pointer", pointer);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
  return call("copy_rows", stream, target, source, 1, size, size);
}
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* c, CUstream stream) {
  REQUIRE(c->srcMemoryType == CU_MEMORYTYPE_HOST && c->dstMemoryType == CU_MEMORYTYPE_DEVICE);
  REQUIRE(!c->srcXInBytes && !c->srcY && !c->dstXInBytes && !c->dstY);
  REQUIRE(c->WidthInBytes == c->dstPitch && c->WidthInBytes <= c->srcPitch);
  REQUIRE(c->srcPitch <= INT32_MAX);
  return call("copy_rows", stream, c->dstDevice, c->srcHost, c->Height, c->dstPitch, c->srcPitch);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  return ask(stream, "create_stream");
}
CUresult cuStreamDestroy(CUstream stream) { return call("destroy", stream); }
CUresult cuStreamSynchronize(CUstream stream) { return call("synchronize_stream", stream); }
CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  REQUIRE(flags == CU_STREAM_WRITE_VALUE_DEFAULT);
  return call("write_word", stream, word, value);
}
CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  REQUIRE(flags == CU_STREAM_WAIT_VALUE_EQ);
  return call("wait_for_word", stream, word, value);
}
// A wrapper around the extension's function might take the GIL, or not survive a replay.
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  Dl_info where;
  REQUIRE(dladdr(reinterpret_cast<void*>(function), &where));
  REQUIRE(std::strstr(where.dli_fname, "/cpu_ext."));
  return call("launch_host_function", stream, function, argument);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return call("begin_capture", stream);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return ask(graph, "end_capture", stream);
}
CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  REQUIRE(!flags);
  return ask(executable, "instantiate", graph);
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { return call("replay", stream, graph); }
CUresult cuGraphDestroy(CUgraph graph) { return call("destroy", graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return call("destroy", graph); }

// The rest is Triton's. A module is PTX with one kernel.
CUresult cuModuleLoadData(CUmodule* module, const void* ptx) { return ask(module, "load", ptx); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    return ask(value, "shared_memory");
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction kernel, void** parameters, void**) {
  REQUIRE(c->gridDimY <= UINT16_MAX && c->gridDimZ <= UINT16_MAX && !c->numAttrs);
  return call("launch", c->hStream, kernel, parameters, c->blockDimX, c->sharedMemBytes,
              c->gridDimX, c->gridDimY, c->gridDimZ);
}

// Triton links these, and has no need of them once there is a context.
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetDevice(CUdevice*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_ERROR_NOT_SUPPORTED; }
