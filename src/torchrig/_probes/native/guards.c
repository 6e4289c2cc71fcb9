/* Fills each fresh tensor with NaN, and puts a guard on either side of it. guards.py drives it.
 *
 * It stands in for c10's two allocating functions, and for the cudaMalloc and cudaFree that c10
 * calls while its cache is off. A block that it has not made goes straight to the real function. */
#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A guard must keep a block's alignment, and outreach a kernel's last tile. */
enum { SHORT_GUARD = 512, LONG_GUARD = 4096, LARGEST_SCALAR = 16, MOST_DAMAGE = 16, CPU = -1 };
enum { MOST_DEVICES = 64, COPY_BY_ADDRESS = 4, NON_BLOCKING = 1, LEAST_ROOM = 65536 };
#define MOST_FILLED ((size_t)256 << 20) /* At each end. Untouched pages cost nothing. */
#define MOST_PUT_OFF ((size_t)64 << 20)
#define TOO_LARGE ((size_t)1 << 46)

typedef struct Block {
    char *data;
    size_t size;
    long serial;
    int device, is_freed;
    struct Block *next_put_off;
} Block;

typedef struct {
    long serial, address, size, device, is_past_the_end, nearest, furthest, reaches_the_edge, is_freed;
} Damage;

/* What guards.py reads and sets. A block has two regions: its body, and then its guards. */
struct {
    long is_on, is_on_for_devices;
    long blocks_made, first_new_block;
    long old_regions_filled, new_regions_filled; /* The rest are left clean. */
    long clean_is_zero;
    long leaves_room; /* After the guard, so that a long overrun does not reach the heap. */
    long damage_count;
    Damage damage[MOST_DAMAGE];
    void (*on_allocation)(long serial, void *address, size_t size);
    void *(*alloc_cpu)(size_t);
    void (*free_cpu)(void *);
    int (*cudaMalloc)(void **, size_t);
    int (*cudaFree)(void *);
    int (*cudaGetDevice)(int *);
    int (*cudaSetDevice)(int);
    int (*cudaGetLastError)(void);
    int (*cudaDeviceSynchronize)(void);
    int (*cudaStreamCreateWithFlags)(void **, unsigned);
    int (*cudaStreamSynchronize)(void *);
    int (*cudaMemsetAsync)(void *, int, size_t, void *);
    int (*cudaMemcpyAsync)(void *, const void *, size_t, int, void *);
} rig = {.old_regions_filled = INT64_MAX, .new_regions_filled = INT64_MAX};

extern void *PyGILState_GetThisThreadState(void);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live;
static Block *put_off; /* Freed on a device, whose kernels may not have run yet. */
static size_t bytes_put_off, bytes_abandoned;
static void *streams[MOST_DEVICES]; /* Our own, which wait for none of the test's work. */
static char has_stream[MOST_DEVICES];

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(take_lock, release_lock, release_lock);
}

static int by_address(const void *a, const void *b) {
    const char *first = ((const Block *)a)->data, *second = ((const Block *)b)->data;
    return (first > second) - (first < second);
}

static size_t guard_after(size_t size) { return size <= LARGEST_SCALAR ? SHORT_GUARD : LONG_GUARD; }
static size_t with_guards(size_t size) { return SHORT_GUARD + size + guard_after(size); }

/* Memory, wherever it is. */

static void set_bytes(const Block *block, char *to, int byte, size_t size) {
    if (block->device == CPU) memset(to, byte, size);
    else rig.cudaMemsetAsync(to, byte, size, streams[block->device]);
}

static void finish(const Block *block) {
    if (block->device != CPU) rig.cudaStreamSynchronize(streams[block->device]);
}

static int copy_on_device(const Block *block, void *to, const void *from, size_t size) {
    void *stream = streams[block->device];
    return rig.cudaMemcpyAsync(to, from, size, COPY_BY_ADDRESS, stream) ||
           rig.cudaStreamSynchronize(stream);
}

/* Filling. */

/* Arithmetic on a CPU passes a NaN's bits on, so a kernel that copies one guard to another, or adds
 * to one, would write what was already there. So blocks differ in those bits, and these are
 * signalling NaNs in float32 and bfloat16, which arithmetic changes. They are NaN in float16 too.
 * No bytes are all that and a float64 NaN, so only the first eight past the end are one. The rest
 * read as a float64 of about -1e306. */
static uint64_t pattern_of(const Block *block, int is_first_past_the_end) {
    long n = block->serial;
    unsigned char bytes[8] = {0x81 + n % 61, 0xFF, 0x81 + n % 59, 0xFF,
                              0x81 + n % 53, 0xFF, 0x81 + n % 47, 0xFF};
    if (is_first_past_the_end && block->size % 8 == 0) bytes[6] = 0xF1 + n % 7;
    uint64_t pattern;
    memcpy(&pattern, bytes, sizeof pattern);
    return pattern;
}

static void write_pattern(const Block *block, char *to, size_t size, int is_past_the_end) {
    uint64_t first = pattern_of(block, is_past_the_end), rest = pattern_of(block, 0);
    memcpy(to, &first, sizeof first);
    for (size_t i = sizeof first; i < size; i += sizeof rest) memcpy(to + i, &rest, sizeof rest);
}

static void paint(const Block *block, char *guard, size_t size) {
    char on_host[LONG_GUARD];
    write_pattern(block, block->device == CPU ? guard : on_host, size, guard > block->data);
    if (block->device != CPU) copy_on_device(block, guard, on_host, size);
}

static int is_filled(const Block *block, int is_guard) {
    long new_serial = block->serial - rig.first_new_block;
    if (new_serial < 0) return 2 * block->serial + is_guard < rig.old_regions_filled;
    return 2 * new_serial + is_guard < rig.new_regions_filled;
}

static void fill_body(const Block *block, int byte) {
    size_t head = block->size < MOST_FILLED ? block->size : MOST_FILLED;
    size_t tail = block->size - head < MOST_FILLED ? block->size - head : MOST_FILLED;
    set_bytes(block, block->data, byte, head);
    if (tail) set_bytes(block, block->data + block->size - tail, byte, tail);
}

static void zero_guards(const Block *block) {
    set_bytes(block, block->data - SHORT_GUARD, 0, SHORT_GUARD);
    set_bytes(block, block->data + block->size, 0, guard_after(block->size));
}

static char *adopt(char *start, size_t size, int device) {
    Block *block = malloc(sizeof *block);
    if (!block) return start;
    *block = (Block){.data = start + SHORT_GUARD, .size = size, .device = device};
    block->serial = __atomic_fetch_add(&rig.blocks_made, 1, __ATOMIC_RELAXED);
    if (is_filled(block, 0)) fill_body(block, 0xFF);
    else if (rig.clean_is_zero) fill_body(block, 0);
    if (is_filled(block, 1)) {
        paint(block, start, SHORT_GUARD);
        paint(block, block->data + size, guard_after(size));
    } else if (rig.clean_is_zero) {
        zero_guards(block);
    }
    finish(block);
    take_lock();
    int is_listed = tsearch(block, &live, by_address) != NULL;
    release_lock();
    if (!is_listed) return free(block), start;
    void (*on_allocation)(long, void *, size_t) = rig.on_allocation;
    /* A thread that is not Python's may be working for one that holds the interpreter's lock. */
    if (on_allocation && PyGILState_GetThisThreadState()) on_allocation(block->serial, block->data, size);
    return block->data;
}

/* Checking. Call these with the lock. */

static void check_guard(const Block *block, char *guard, size_t size, int is_past_the_end) {
    char on_host[LONG_GUARD];
    const char *found = block->device == CPU ? guard : on_host;
    if (block->device != CPU && copy_on_device(block, on_host, guard, size)) return;
    uint64_t start[2] = {pattern_of(block, is_past_the_end), pattern_of(block, 0)};
    if (!memcmp(found, start, 16) && !memcmp(found + 8, found + 16, size - 16)) return;
    char expected[LONG_GUARD];
    write_pattern(block, expected, size, is_past_the_end);
    long first = 0, last = size - 1;
    while (first < last && found[first] == expected[first]) first++;
    while (last > first && found[last] == expected[last]) last--;
    long nearest = is_past_the_end ? first : (long)size - 1 - last;
    long furthest = is_past_the_end ? last : (long)size - 1 - first;
    if (rig.damage_count < MOST_DAMAGE) {
        rig.damage[rig.damage_count++] = (Damage){
            block->serial, (long)block->data, block->size, block->device,
            is_past_the_end, nearest, furthest, furthest >= (long)size - 8, block->is_freed};
    }
    paint(block, guard, size); /* So that no later test is blamed. */
}

static void check(const Block *block) {
    if (!is_filled(block, 1)) return;
    check_guard(block, block->data + block->size, guard_after(block->size), 1);
    check_guard(block, block->data - SHORT_GUARD, SHORT_GUARD, 0);
}

static Block *take_out(void *data) {
    Block key = {.data = data};
    Block **node = tfind(&key, &live, by_address);
    Block *block = node ? *node : NULL;
    if (!block) return NULL;
    tdelete(&key, &live, by_address);
    block->is_freed = 1;
    return block;
}

/* The CPU. These names are c10's, so that a library that is loaded later finds ours first. */

static void *guarded_alloc_cpu(size_t size) {
    if (!rig.is_on || !size || size > TOO_LARGE) return rig.alloc_cpu(size);
    size_t room = rig.leaves_room ? LEAST_ROOM + size : 0;
    return adopt(rig.alloc_cpu(with_guards(size) + room), size, CPU);
}

static void guarded_free_cpu(void *data) {
    take_lock();
    Block *block = take_out(data);
    if (block) check(block);
    int is_heap_in_doubt = rig.damage_count > 0; /* To free into it could crash before the report. */
    release_lock();
    if (block && is_heap_in_doubt && bytes_abandoned < MOST_PUT_OFF) {
        bytes_abandoned += with_guards(block->size);
        return;
    }
    rig.free_cpu(block ? block->data - SHORT_GUARD : data);
    free(block);
}

void *_ZN3c109alloc_cpuEm(size_t) __attribute__((alias("guarded_alloc_cpu")));
void _ZN3c108free_cpuEPv(void *) __attribute__((alias("guarded_free_cpu")));

/* Devices. */

static void await_devices(void) {
    int current = CPU;
    for (int device = 0; device < MOST_DEVICES; device++) {
        if (!has_stream[device]) continue;
        if (current == CPU) rig.cudaGetDevice(&current);
        rig.cudaSetDevice(device);
        rig.cudaDeviceSynchronize();
    }
    if (current != CPU) rig.cudaSetDevice(current);
}

static void free_what_was_put_off(void) {
    take_lock();
    Block *block = put_off;
    put_off = NULL;
    bytes_put_off = 0;
    release_lock();
    await_devices();
    while (block) {
        Block *next = block->next_put_off;
        take_lock();
        check(block);
        release_lock();
        rig.cudaFree(block->data - SHORT_GUARD);
        free(block);
        block = next;
    }
}

static int guarded_cuda_malloc(void **out, size_t size) {
    int device;
    if (!rig.is_on_for_devices || !size || size > TOO_LARGE || rig.cudaGetDevice(&device) ||
        device >= MOST_DEVICES) {
        return rig.cudaMalloc(out, size);
    }
    if (bytes_put_off > MOST_PUT_OFF) free_what_was_put_off();
    int error = rig.cudaMalloc(out, with_guards(size));
    if (error && put_off) {
        rig.cudaGetLastError();
        free_what_was_put_off();
        error = rig.cudaMalloc(out, with_guards(size));
    }
    if (error) return error;
    take_lock();
    if (!has_stream[device]) {
        has_stream[device] = !rig.cudaStreamCreateWithFlags(&streams[device], NON_BLOCKING);
    }
    release_lock();
    *out = adopt(*out, size, device);
    return 0;
}

/* To wait for the device here would be slow, and would break a graph's capture. */
static int guarded_cuda_free(void *data) {
    take_lock();
    Block *block = take_out(data);
    if (block) {
        block->next_put_off = put_off;
        put_off = block;
        bytes_put_off += with_guards(block->size);
    }
    release_lock();
    return block ? 0 : rig.cudaFree(data);
}

/* What guards.py calls. */

static size_t wanted_size;
static int wants_devices;

static void check_if_wanted(const void *node, VISIT visit, int depth) {
    const Block *block = *(Block *const *)node;
    int is_wanted = (!wanted_size || block->size == wanted_size) && (block->device == CPU || wants_devices);
    if ((visit == postorder || visit == leaf) && is_wanted) check(block);
}

/* Checks the live blocks of one size, or with 0 all of them. */
void torchrig_check(size_t size, int on_devices_too) {
    if (on_devices_too) free_what_was_put_off();
    take_lock();
    wanted_size = size;
    wants_devices = on_devices_too;
    twalk(live, check_if_wanted);
    release_lock();
}

static void clean_if_unfilled(const void *node, VISIT visit, int depth) {
    const Block *block = *(Block *const *)node;
    if (visit != postorder && visit != leaf) return;
    if (!is_filled(block, 1)) zero_guards(block);
    finish(block);
    if (is_filled(block, 0) || block->device != CPU || block->size > 2 * MOST_FILLED) return;
    uint32_t *words = (uint32_t *)block->data;
    for (size_t i = 0; i < block->size / 4; i++) {
        if (words[i] == UINT32_MAX) words[i] = 0;
    }
}

/* Takes the fill back out of the blocks that exist, as far as it can still be told. */
void torchrig_clean_old_blocks(void) {
    take_lock();
    twalk(live, clean_if_unfilled);
    release_lock();
}

static void *replacement_for(const char *symbol, const char *library) {
    if (!strcmp(symbol, "_ZN3c109alloc_cpuEm")) return guarded_alloc_cpu;
    if (!strcmp(symbol, "_ZN3c108free_cpuEPv")) return guarded_free_cpu;
    if (!rig.cudaMalloc || !strstr(library, "libc10_cuda.so")) return NULL;
    if (!strcmp(symbol, "cudaMalloc")) return guarded_cuda_malloc;
    return strcmp(symbol, "cudaFree") ? NULL : guarded_cuda_free;
}

static int redirect_library(struct dl_phdr_info *library, size_t unused, void *nothing) {
    uintptr_t base = library->dlpi_addr, page = sysconf(_SC_PAGESIZE), found[DT_NUM] = {0};
    for (int i = 0; i < library->dlpi_phnum; i++) {
        if (library->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
        ElfW(Dyn) *entry = (void *)(base + library->dlpi_phdr[i].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++) {
            if (entry->d_tag > 0 && entry->d_tag < DT_NUM) found[entry->d_tag] = entry->d_un.d_val;
        }
    }
    /* Some loaders have added the base to these addresses already. */
#define TABLE(tag) (void *)(found[tag] < base ? base + found[tag] : found[tag])
    const ElfW(Sym) *symbols = TABLE(DT_SYMTAB);
    const char *names = TABLE(DT_STRTAB);
    const ElfW(Rela) *tables[] = {TABLE(DT_JMPREL), TABLE(DT_RELA)};
    const size_t sizes[] = {found[DT_PLTRELSZ], found[DT_RELASZ]};
    for (int which = 0; which < 2; which++) {
        for (size_t i = 0; i < sizes[which] / sizeof(ElfW(Rela)); i++) {
            size_t symbol = ELF64_R_SYM(tables[which][i].r_info);
            void *ours = symbol ? replacement_for(names + symbols[symbol].st_name, library->dlpi_name) : NULL;
            uintptr_t slot = base + tables[which][i].r_offset;
            if (ours && !mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE)) *(void **)slot = ours;
        }
    }
    return 0;
}

/* Rewrites the addresses that the loader has given to the libraries that are loaded already. */
void torchrig_redirect(void) { dl_iterate_phdr(redirect_library, NULL); }
