/* Writes a thread's native frames when a signal arrives. stacks.py gives them their names.
 *
 * faulthandler is installed over these handlers, and calls them once it has written the Python
 * stacks. So nothing that goes wrong here can lose those. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

enum { MOST_FRAMES = 64, MOST_OTHER_THREADS = 4, MILLISECONDS_FOR_OTHERS = 100 };

typedef struct {
    char *addresses[MOST_FRAMES];
    int count;
} Frames;

static struct sigaction displaced[NSIG];
static int output = -1;
static int asking_signal;
static volatile int fatal_signal, others_awaited;
static Dl_info interpreter;

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *argument) {
    Frames *frames = argument;
    int was_interrupted = 0;
    char *address = (char *)_Unwind_GetIPInfo(context, &was_interrupted);
    if (was_interrupted) frames->count = 0; /* All so far have been handlers. */
    if (!address || frames->count == MOST_FRAMES) return _URC_END_OF_STACK;
    /* A caller's address is that of the instruction after its call. */
    frames->addresses[frames->count++] = was_interrupted ? address : address - 1;
    return _URC_NO_REASON;
}

/* Writes the frames below the innermost Python one, at one go, since other threads write too. */
static void write_frames(const char *whose) {
    char text[16384];
    Frames frames = {.count = 0};
    _Unwind_Backtrace(add_frame, &frames);
    int length = sprintf(text, "<native %s>\n", whose);
    for (int i = 0; i < frames.count && length < (int)sizeof text - 2048; i++) {
        Dl_info found;
        if (!dladdr(frames.addresses[i], &found)) continue;
        if (found.dli_saddr == interpreter.dli_saddr) break;
        if (found.dli_fbase == interpreter.dli_fbase) continue;
        length += sprintf(text + length, "%lx %.200s %.1024s\n",
                          (unsigned long)(frames.addresses[i] - (char *)found.dli_fbase),
                          found.dli_sname ? found.dli_sname : "-", found.dli_fname);
    }
    length += sprintf(text + length, "</native>\n");
    (void)!write(output, text, length);
}

static void handle(int number, void (*handler)(int), struct sigaction *before) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_NODEFER | SA_ONSTACK};
    sigaction(number, &action, before);
}

/* The unwinder has crashed, or waits for a lock. The process must end as it would have. */
static void give_up(int number) {
    handle(fatal_signal, SIG_DFL, NULL);
    raise(fatal_signal);
}

static void on_fatal_signal(int number) {
    static const int troubles[] = {SIGSEGV, SIGBUS, SIGALRM};
    struct sigaction before[3];
    fatal_signal = number;
    for (int i = 0; i < 3; i++) handle(troubles[i], give_up, &before[i]);
    alarm(1);
    write_frames("own");
    alarm(0);
    for (int i = 0; i < 3; i++) sigaction(troubles[i], &before[i], NULL);
    sigaction(number, &displaced[number], NULL);
    raise(number);
}

static void on_being_asked(int number) {
    int error = errno;
    write_frames("other");
    __atomic_fetch_sub(&others_awaited, 1, __ATOMIC_SEQ_CST);
    errno = error;
}

static int is_running(int thread) {
    char text[128];
    sprintf(text, "/proc/self/task/%d/stat", thread);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    char *end_of_name = strrchr(text, ')');
    return end_of_name && end_of_name[2] == 'R';
}

/* A test that has hung may only be waiting for the thread that is at fault. */
static void ask_running_threads(void) {
    DIR *threads = opendir("/proc/self/task");
    if (!threads) return;
    int asked = 0;
    for (struct dirent *entry; asked < MOST_OTHER_THREADS && (entry = readdir(threads));) {
        int thread = atoi(entry->d_name);
        if (!thread || thread == syscall(SYS_gettid) || !is_running(thread)) continue;
        __atomic_fetch_add(&others_awaited, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_tgkill, getpid(), thread, asking_signal);
        asked++;
    }
    closedir(threads);
    for (int i = 0; i < MILLISECONDS_FOR_OTHERS && others_awaited > 0; i++) usleep(1000);
}

/* If this hangs, the controller kills the process a second later, as it would have anyway. */
static void on_timeout(int number) {
    int error = errno;
    write_frames("own");
    handle(asking_signal, on_being_asked, NULL);
    ask_running_threads();
    displaced[number].sa_handler(number); /* Python's, which raises an exception later. */
    errno = error;
}

static void displace(int number, void (*handler)(int)) {
    struct sigaction before;
    handle(number, handler, &before);
    if (before.sa_handler != handler) displaced[number] = before;
}

/* `unwinding` must have a handler of Python's. `asking` must be of no other use. */
void torchrig_arm(int descriptor, int dumping, int unwinding, int asking) {
    const int fatal[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, dumping};
    output = descriptor;
    asking_signal = asking;
    if (!interpreter.dli_fbase) dladdr(dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault"), &interpreter);
    for (int i = 0; i < 6; i++) displace(fatal[i], on_fatal_signal);
    displace(unwinding, on_timeout);
}

/* faulthandler's own stack for signals is too small for the unwinder. */
void torchrig_widen_signal_stack(void) {
    static char room[1 << 18];
    sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL);
}
