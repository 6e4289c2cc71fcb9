/* A stand-in for the parts of CUDA 13 that PyTorch needs to manage devices and memory.
 * It is preloaded, and answers for the runtime, the driver, NVML, cuBLAS and NCCL. See README.md.
 *
 * Each function declares only the leading arguments that it reads, as 64-bit Linux allows.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID = 1, NO_MEMORY = 2, UNINITIALISED = 3, OLD_DRIVER = 35, UNAVAILABLE = 46,
       NO_DEVICE = 100, BAD_DEVICE = 101, NOT_READY = 600, ASSERTED = 710, UNSUPPORTED = 801,
       WHILE_CAPTURING = 900, CAPTURE_BROKEN = 901 };
enum { MOST_DEVICES = 16, MOST_PAGES = 1 << 16, MIB = 1 << 20, PAGE = 2 * MIB, CHUNK = 32 * MIB };

static struct device {
    int physical, has_context;
    size_t bytes, pages;
    char holds[MOST_PAGES];
    size_t reserved, reserved_peak, used, used_peak; /* cudaMallocAsync's pool */
    double busy_until;
} devices[MOST_DEVICES];

static int count, start_error, sticky_error, ledger;
static pid_t starter;
static __thread int current, last_error;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define TRY(call) do { int error = (call); if (error) return last_error = error; } while (0)

static double setting(const char *name, double otherwise) {
    return getenv(name) ? atof(getenv(name)) : otherwise;
}
static int installed(void) {
    int wanted = setting("STANDIN_DEVICES", 2);
    return wanted < MOST_DEVICES ? wanted : MOST_DEVICES;
}
static size_t capacity(void) {
    size_t wanted = setting("STANDIN_MIB", 1024) * MIB / PAGE;
    return wanted < MOST_PAGES ? wanted : MOST_PAGES;
}
static int is_unified(void) { return getenv("STANDIN_PAGE_CACHE_MIB") != NULL; }
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}
static int wait_until(double time) {
    for (double left; (left = time - now()) > 0;) usleep(left < 0.5 ? left * 1e6 : 5e5);
    return OK;
}

/* ---- Starting ---- */

static int choose_devices(const char *list) {
    if (setting("STANDIN_DRIVER", 13000) < 13000) return OLD_DRIVER;
    for (; !list && count < installed(); count++) devices[count].physical = count;
    for (char *end; list; list = *end == ',' ? end + 1 : NULL) {
        long physical = strtol(list, &end, 10);
        if (end == list || physical < 0 || physical >= installed()) break;
        for (int i = 0; i < count; i++)
            if (devices[i].physical == physical) return BAD_DEVICE;
        devices[count++].physical = physical;
    }
    return count ? OK : NO_DEVICE;
}

static int start(void) {
    if (starter && starter != getpid()) return start_error ?: UNINITIALISED;
    LOCKED;
    if (!starter) {
        starter = getpid();
        start_error = choose_devices(getenv("CUDA_VISIBLE_DEVICES"));
        ledger = open(getenv("STANDIN_LEDGER") ?: "", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        if (ledger < 0) perror("stand-in: STANDIN_LEDGER"), abort();
    }
    return start_error;
}
static int valid(int index) { return start() ?: index < 0 || index >= count ? BAD_DEVICE : OK; }

/* ---- Capacity. A process owns a page by locking a byte of the ledger, which stays empty. The
 * kernel drops the locks when the process dies, and gives none to a fork. ---- */

static int lock_byte(struct device *device, size_t page, int command, short type) {
    struct flock byte = {.l_type = type, .l_len = 1};
    byte.l_start = device->physical * (MOST_PAGES + 2) + page;
    return fcntl(ledger, command, &byte) == 0 && (command != F_GETLK || byte.l_type == F_UNLCK);
}
static int is_free(struct device *device, size_t page) {
    return !device->holds[page] && lock_byte(device, page, F_GETLK, F_WRLCK);
}
static size_t free_pages(struct device *device) {
    size_t found = 0;
    for (size_t page = capacity(); page--;) found += is_free(device, page);
    return found;
}

static int charge(struct device *device, long bytes) {
    LOCKED;
    size_t wanted = (device->bytes + bytes + PAGE - 1) / PAGE;
    while (!lock_byte(device, MOST_PAGES, F_SETLKW, F_WRLCK)) {} /* One process at a time. */
    int fits = wanted <= device->pages || wanted - device->pages <= free_pages(device);
    for (size_t page = 0; fits && device->pages != wanted; page++)
        if (device->pages > wanted && device->holds[page])
            lock_byte(device, page, F_SETLK, F_UNLCK), device->holds[page] = 0, device->pages--;
        else if (device->pages < wanted && is_free(device, page))
            lock_byte(device, page, F_SETLK, F_WRLCK), device->holds[page] = 1, device->pages++;
    lock_byte(device, MOST_PAGES, F_SETLK, F_UNLCK);
    if (fits) device->bytes += bytes;
    return fits ? OK : NO_MEMORY;
}

/* Whatever uses the current device calls this first. */
static int context(void) {
    TRY(start() ?: sticky_error);
    LOCKED;
    if (devices[current].has_context) return OK;
    int is_exclusive = setting("STANDIN_EXCLUSIVE", 0);
    if (is_exclusive && !lock_byte(&devices[current], MOST_PAGES + 1, F_SETLK, F_WRLCK)) TRY(UNAVAILABLE);
    wait_until(now() + setting("STANDIN_CONTEXT_SECONDS", 0));
    TRY(charge(&devices[current], setting("STANDIN_CONTEXT_MIB", 64) * MIB));
    devices[current].has_context = 1;
    return OK;
}

/* ---- Devices and errors ---- */

int cudaGetDeviceCount(int *out) { *out = 0; TRY(start()); *out = count; return OK; }
int cudaGetDevice(int *out) { TRY(start()); *out = current; return OK; }
int cudaSetDevice(int index) {
    TRY(valid(index));
    current = index;
    return devices[index].has_context ? OK : context();
}
int cudaDriverGetVersion(int *out) { *out = setting("STANDIN_DRIVER", 13000); return OK; }
int cudaRuntimeGetVersion(int *out) { *out = 13000; return OK; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = OK; return error; }
int cudaDeviceCanAccessPeer(int *out) { *out = 0; return OK; }
int cudaDeviceGetPCIBusId(char *out, int size, int index) {
    TRY(valid(index));
    snprintf(out, size, "0000:%02x:00.0", devices[index].physical);
    return OK;
}

int cudaGetDeviceProperties(char *out, int index) {
    static const int at_offsets[][2] = {
        {296, 48 << 10}, {672, 163 << 10}, {624, 164 << 10}, /* shared: block, opt-in, processor */
        {304, 65536}, {632, 65536},                          /* registers: block, processor */
        {308, 32}, {320, 1024}, {604, 2048},                 /* threads: warp, block, processor */
        {324, 1024}, {328, 1024}, {332, 64},                 /* largest block */
        {336, 0x7fffffff}, {340, 65535}, {344, 65535},       /* largest grid */
        {384, 8}, {688, 32},                                 /* processors, and blocks on each */
        {360, 8}, {596, 4 * MIB},                            /* capability 8.0, L2 cache */
    };
    TRY(valid(index));
    memset(out, 0, 1008);
    sprintf(out, "Stand-in GPU");
    for (size_t i = 0; i < sizeof at_offsets / sizeof *at_offsets; i++)
        *(int *)(out + at_offsets[i][0]) = at_offsets[i][1];
    *(size_t *)(out + 288) = capacity() * PAGE;
    *(int *)(out + 388) = is_unified();
    out[271] = out[568] = devices[index].physical; /* UUID, PCI bus */
    return OK;
}
int cudaDeviceGetAttribute(int *out, unsigned which, int index) {
    static const int known[] = { /* Some of the same figures, and memory pools. The rest are 0. */
        [1] = 1024, [5] = 0x7fffffff, [8] = 48 << 10, [10] = 32, [16] = 8, [39] = 2048, [75] = 8, [115] = 1};
    TRY(valid(index));
    *out = which < sizeof known / sizeof *known ? known[which] : 0;
    if (which == 18) *out = is_unified();
    if (which == 20) *out = setting("STANDIN_EXCLUSIVE", 0) ? 3 : 0;
    return OK;
}

/* ---- Memory ---- */

enum kind { PINNED, PLAIN, POOLED };
static struct block { struct block *next; char *start; size_t size; int index, kind; } *blocks;

static int resize_pool(struct device *device, size_t used, int trim) {
    size_t reserved = (used + CHUNK - 1) / CHUNK * CHUNK;
    if (trim || reserved > device->reserved) {
        TRY(charge(device, reserved - device->reserved));
        device->reserved = reserved;
    }
    device->used = used;
    if (used > device->used_peak) device->used_peak = used;
    if (reserved > device->reserved_peak) device->reserved_peak = reserved;
    return OK;
}
static int account(int index, enum kind kind, long bytes) {
    struct device *device = &devices[index];
    if (kind == POOLED) return resize_pool(device, device->used + bytes, 0);
    return kind == PLAIN ? charge(device, bytes) : OK;
}

static int allocate(void **out, size_t size, enum kind kind) {
    TRY(context());
    LOCKED;
    TRY(account(current, kind, size));
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE; /* Not the process's own memory. */
    *out = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (*out == MAP_FAILED) return account(current, kind, -size), last_error = NO_MEMORY;
    struct block *block = malloc(sizeof *block);
    *block = (struct block){blocks, *out, size, current, kind};
    blocks = block;
    return OK;
}
static struct block **link_to(char *address) {
    struct block **link = &blocks;
    while (*link && (size_t)(address - (*link)->start) > (*link)->size) link = &(*link)->next;
    return link;
}

int cudaFree(void *address) {
    TRY(context());
    LOCKED;
    struct block **link = link_to(address), *block = *link;
    if (!block) return address ? last_error = INVALID : OK;
    *link = block->next;
    account(block->index, block->kind, -block->size);
    munmap(block->start, block->size + 1);
    free(block);
    return OK;
}
int cudaMalloc(void **out, size_t size) { return allocate(out, size, PLAIN); }
int cudaMallocAsync(void **out, size_t size) { return allocate(out, size, POOLED); }
int cudaHostAlloc(void **out, size_t size) { return allocate(out, size, PINNED); }
int cudaFreeAsync(void *address) { return cudaFree(address); }
int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemGetInfo(size_t *unused, size_t *total) {
    TRY(context());
    *unused = free_pages(&devices[current]) * PAGE, *total = capacity() * PAGE;
    size_t cached = setting("STANDIN_PAGE_CACHE_MIB", 0) * MIB;
    *unused -= cached < *unused ? cached : *unused;
    return OK;
}
struct pointer { int type, index; void *device, *host; };
int cudaPointerGetAttributes(struct pointer *out, void *address) {
    TRY(start());
    LOCKED;
    struct block *block = *link_to(address);
    out->type = !block ? 0 : block->kind == PINNED ? 1 : 2, out->index = block ? block->index : -2;
    out->device = out->host = address;
    return OK;
}

int cudaMemcpy(void *to, void *from, size_t size) { TRY(context()); memmove(to, from, size); return OK; }
int cudaMemset(void *to, int byte, size_t size) { TRY(context()); memset(to, byte, size); return OK; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemsetAsync(void *to, int byte, size_t size) { return cudaMemset(to, byte, size); }
int cudaMemcpyPeerAsync(void *to, int there, void *from, int here, size_t size) {
    return cudaMemcpy(to, from, size);
}

int cudaDeviceGetDefaultMemPool(struct device **out, int index) {
    TRY(valid(index));
    *out = &devices[index];
    return OK;
}
int cudaMemPoolTrimTo(struct device *pool) { LOCKED; return resize_pool(pool, pool->used, 1); }
int cudaMemPoolGetAttribute(struct device *pool, int which, size_t *out) {
    size_t from_five[] = {pool->reserved, pool->reserved_peak, pool->used, pool->used_peak};
    if (which < 5 || which > 8) return last_error = UNSUPPORTED;
    *out = from_five[which - 5];
    return OK;
}
int cudaMemPoolSetAttribute(struct device *pool, int which) {
    if (which == 6) pool->reserved_peak = pool->reserved;
    if (which == 8) pool->used_peak = pool->used;
    return OK;
}

/* ---- Streams and events. A device's streams are one queue, and an event is a time, until the
 * process makes a communicator. From then on each stands for the last work that was queued. ---- */

struct handle { double time; struct work *work; };
static int has_streams;

static double idle_at(void) {
    double time = now();
    return devices[current].busy_until > time ? devices[current].busy_until : time;
}
static int new_handle(void **out) { TRY(context()); *out = calloc(1, sizeof(struct handle)); return OK; }

#include "nccl.c"

/* A capture records nothing. It breaks if a thread in the global mode asks after an event. */
static void *captured_stream;
static int capture_error;
static __thread int capture_mode;
int cudaThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode, *mode = previous;
    return OK;
}
int cuThreadExchangeStreamCaptureMode(int *mode) { return cudaThreadExchangeStreamCaptureMode(mode); }
int cudaStreamBeginCapture(void *stream) { captured_stream = stream, capture_error = OK; return context(); }
int cudaStreamEndCapture(void *stream, void **graph) {
    captured_stream = NULL;
    TRY(capture_error);
    return new_handle(graph);
}
int cudaStreamIsCapturing(void *stream, int *out) { *out = stream && stream == captured_stream; return context(); }
int cudaStreamGetCaptureInfo(void *stream, int *out, unsigned long long *id) {
    if (id) *id = 1;
    return cudaStreamIsCapturing(stream, out);
}
int cudaGraphGetNodes(void *graph, void *nodes, size_t *found) { *found = 1; return OK; }

int cudaDeviceSynchronize(void) {
    TRY(context());
    if (has_streams) wait_for_all();
    return wait_until(idle_at());
}
int cudaStreamSynchronize(void *stream) {
    return has_streams ? context() ?: wait_for(stream_of(stream)->work) : cudaDeviceSynchronize();
}
int cudaStreamQuery(void *stream) {
    TRY(context());
    int is_idle = has_streams ? has_ended(stream_of(stream)->work) : devices[current].busy_until <= now();
    return is_idle ? OK : NOT_READY;
}
int cudaStreamWaitEvent(void *stream, struct handle *event) {
    TRY(context());
    return has_streams ? queue_wait(stream, event) : OK;
}
int cudaStreamGetPriority(void *stream, int *out) { *out = 0; return context(); }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return context(); }
int cudaEventRecord(struct handle *event, void *stream) {
    TRY(context());
    *event = has_streams ? (struct handle){now(), stream_of(stream)->work} : (struct handle){idle_at()};
    return OK;
}
int cudaEventRecordWithFlags(struct handle *event, void *stream) { return cudaEventRecord(event, stream); }
int cudaEventQuery(struct handle *event) {
    TRY(sticky_error);
    if (captured_stream && !capture_mode) return capture_error = CAPTURE_BROKEN, last_error = WHILE_CAPTURING;
    return event->time > now() || !has_ended(event->work) ? NOT_READY : OK;
}
int cudaEventSynchronize(struct handle *event) {
    TRY(sticky_error);
    return wait_for(event->work) ?: wait_until(event->time);
}
int cudaEventDestroy(struct handle *event) { free(event); return OK; }
static double time_of(struct handle *event) { return later(event->time, event->work ? event->work->ends_at : 0); }
int cudaEventElapsedTime(float *milliseconds, struct handle *from, struct handle *to) {
    TRY(cudaEventQuery(from) ?: cudaEventQuery(to));
    *milliseconds = (time_of(to) - time_of(from)) * 1e3;
    return OK;
}

/* ---- Kernels do nothing. That of torch.cuda._sleep keeps the device busy, at 1 GHz. ---- */

static void *spin_kernel;
void __cudaRegisterFunction(void *binary, void *kernel, char *name) {
    if (strstr(name, "spin_kernel")) spin_kernel = kernel;
}
struct dim3 { unsigned x, y, z; };
static double throttled_until;
static int is_throttled(void) { return now() < throttled_until; }
int cudaLaunchKernel(void *kernel, struct dim3 grid, struct dim3 block, long **arguments, size_t shared, void *stream) {
    TRY(context());
    if (kernel != spin_kernel) return OK;
    double seconds = *arguments[0] / (is_throttled() ? 5e8 : 1e9);
    if (has_streams) return queue_sleep(stream, seconds);
    devices[current].busy_until = idle_at() + seconds;
    return OK;
}
int __cudaLaunchKernel(void *kernel, struct dim3 grid, struct dim3 block, long **arguments, size_t shared, void *stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
static int pay_for(const char *name) { /* It is never given back. */
    long bytes = setting(name, 0) * MIB;
    return bytes ? context() ?: charge(&devices[current], bytes) : OK;
}
int __cudaGetKernel(void **out, void *kernel) { *out = kernel; return pay_for("STANDIN_KERNEL_MIB"); }
static __thread void *stream_of_launch;
int __cudaPushCallConfiguration(struct dim3 grid, struct dim3 block, size_t shared, void *stream) {
    stream_of_launch = stream;
    return OK;
}
int __cudaPopCallConfiguration(void *grid, void *block, size_t *shared, void **stream) {
    *stream = stream_of_launch;
    return OK;
}
void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out) { *out = 2; return context(); }
int cudaFuncGetAttributes(int *out) {
    memset(out, 0, 144);
    out[6] = 1024, out[7] = 32, out[8] = out[9] = 80; /* threads, registers, versions */
    return context();
}

/* ---- The driver, NVML and cuBLAS ---- */

int cuInit(void) { return start(); }
int cuDriverGetVersion(int *out) { return cudaDriverGetVersion(out); }
int cuDeviceGetCount(int *out) { return starter == getpid() && !start_error ? *out = count, OK : UNINITIALISED; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) {
    *flags = 0, *active = !valid(index) && devices[index].has_context;
    return valid(index);
}
int cuCtxGetCurrent(void **out) { *out = devices[current].has_context ? &devices[current] : NULL; return OK; }
int cuDevicePrimaryCtxRetain(void **out, int index) { *out = &devices[index]; return cudaSetDevice(index); }
int cuDeviceGet(int *out, int index) { *out = index; return valid(index); }
int cuDevicePrimaryCtxReset_v2(int index) {
    devices[index].has_context = 0;
    lock_byte(&devices[index], MOST_PAGES + 1, F_SETLK, F_UNLCK);
    return charge(&devices[index], -devices[index].bytes);
}
int cuMemAlloc_v2(void **out, size_t size) { return cudaMalloc(out, size); }
int cuMemFree_v2(void *address) { return cudaFree(address); }
int cuGetErrorString(int error, const char **out) { *out = "an error in the stand-in"; return OK; }
static int unsupported(void) { return UNSUPPORTED; }
int cuGetExportTable(void **out) { *out = NULL; return UNSUPPORTED; }
int cudaGetDriverEntryPointByVersion(char *name, void **out, int version, long flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name) ?: unsupported;
    if (status) *status = 0;
    return OK;
}

int nvmlInit_v2(void) { return setting("STANDIN_NVML_DEVICES", 0) < 0 ? 9 : OK; }
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlDeviceGetCount_v2(int *out) { *out = setting("STANDIN_NVML_DEVICES", installed()); return OK; }
int nvmlDeviceGetHandleByIndex_v2(int index, long *out) { *out = 1 + index; return OK; }
int nvmlDeviceGetMemoryInfo(long handle, size_t *out) {
    static struct device device;
    if (!ledger) ledger = open(getenv("STANDIN_LEDGER"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    device.physical = handle - 1;
    out[0] = capacity() * PAGE, out[1] = free_pages(&device) * PAGE, out[2] = out[0] - out[1];
    return OK;
}
int nvmlDeviceGetComputeMode(long handle, int *out) { *out = setting("STANDIN_EXCLUSIVE", 0) ? 3 : 0; return OK; }
int nvmlDeviceGetClockInfo(long handle, int which, unsigned *out) { *out = is_throttled() ? 500 : 1000; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, long *out) { *out = is_throttled() ? 0x20 : 0; return OK; }
int nvmlDeviceGetComputeRunningProcesses(void *device, int *out) { *out = 0; return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(char *id, long *out) {
    *out = 1 + strtol(strchr(id, ':') + 1, NULL, 16);
    return OK;
}
/* It tells only of the caller. In a container, it often knows that by another process id. */
struct process { unsigned pid; size_t bytes; unsigned instances[2]; };
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *found, struct process *out) {
    unsigned pid = getpid() + (setting("STANDIN_CONTAINER", 0) ? 1 << 23 : 0);
    *found = 0;
    for (int i = 0; starter == getpid() && i < count; i++)
        if (devices[i].physical == handle - 1 && devices[i].has_context)
            out[(*found)++] = (struct process){pid, devices[i].pages * PAGE};
    return OK;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 3; } /* not supported */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 3; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return cudaDriverGetVersion(out); }

int cublasCreate_v2(void **out) { return pay_for("STANDIN_CUBLAS_MIB") ? 1 : new_handle(out); } /* not initialised */
int cublasGetMathMode(void *handle, int *out) { *out = 0; return OK; }
int cublasGetPointerMode_v2(void *handle, int *out) { *out = 0; return OK; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return OK;
}

#define SUCCEEDS(name) int name(void) { return OK; }
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaInitModule)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cudaMemPoolSetAccess) SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(nvmlShutdown)

#define NEEDS_A_CONTEXT(name) int name(void) { return context(); }
NEEDS_A_CONTEXT(cudaGraphLaunch) NEEDS_A_CONTEXT(cudaFuncSetAttribute) NEEDS_A_CONTEXT(cudaLaunchKernelExC)
NEEDS_A_CONTEXT(cuLaunchKernel) NEEDS_A_CONTEXT(cublasLtMatmul) NEEDS_A_CONTEXT(cublasGemmEx)
NEEDS_A_CONTEXT(cublasSgemm_v2) NEEDS_A_CONTEXT(cublasDgemm_v2) NEEDS_A_CONTEXT(cublasSgemmEx)
NEEDS_A_CONTEXT(cublasSgemv_v2) NEEDS_A_CONTEXT(cublasDgemv_v2) NEEDS_A_CONTEXT(cublasSdot_v2)
NEEDS_A_CONTEXT(cublasSgemmStridedBatched) NEEDS_A_CONTEXT(cublasGemmStridedBatchedEx)

#define MAKES_A_HANDLE(name) int name(void **out) { return new_handle(out); }
MAKES_A_HANDLE(cudaStreamCreate) MAKES_A_HANDLE(cudaStreamCreateWithFlags)
MAKES_A_HANDLE(cudaStreamCreateWithPriority) MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags) MAKES_A_HANDLE(cuModuleLoadData)
MAKES_A_HANDLE(cuModuleGetFunction) MAKES_A_HANDLE(cudaGraphInstantiateWithFlags)

/* ---- For tests ---- */

void standin_fault(void) { sticky_error = ASSERTED; }
void standin_separate_streams(void) { has_streams = 1; }
void standin_throttle(int milliseconds) { throttled_until = now() + milliseconds / 1e3; }
int standin_physical(int index) { return valid(index) ? -1 : devices[index].physical; }
