/* NCCL's timing, for torch's real process group and flight recorder. No data moves.
 * standin.c includes this file.
 *
 * Making a communicator blocks until every rank has joined. Any other call only queues work on a
 * stream. That work starts after all that came before it on its stream and on its communicator,
 * and ends once each partner has started the same call. Calls that differ never end.
 */
enum { MOST_RANKS = 8, MOST_CALLS = 4096, MOST_PARTS = 64 };

/* ---- Work. It is settled once the time of its end is known. ---- */

struct arrival { volatile long call; volatile double at; };
struct part { struct arrival *arrivals; int count, own; long call; };
struct work {
    struct work *after[2], *next_unsettled;
    double queued_at, seconds, ends_at;
    struct part *parts;
    int part_count;
};
static struct work *unsettled;
static struct handle default_stream;

static double later(double one, double other) { return one > other ? one : other; }

static void settle(struct work *work) {
    double start = work->queued_at;
    for (int i = 0; i < 2; i++) {
        if (work->after[i] && !work->after[i]->ends_at) return;
        if (work->after[i]) start = later(start, work->after[i]->ends_at);
    }
    struct part *parts_end = work->parts + work->part_count;
    for (struct part *part = work->parts; part < parts_end; part++) {
        part->arrivals[part->own].call = part->call;
        __sync_synchronize();
        part->arrivals[part->own].at = start;
    }
    double end = start + work->seconds;
    for (struct part *part = work->parts; part < parts_end; part++)
        for (int i = 0; i < part->count; i++) {
            if (!part->arrivals[i].at || part->arrivals[i].call != part->call) return;
            end = later(end, part->arrivals[i].at);
        }
    work->ends_at = end;
}

/* torch's watchdog asks often enough to keep this going while the main thread is elsewhere. */
static struct work **settle_all(void) {
    LOCKED;
    struct work **link = &unsettled;
    while (*link) {
        settle(*link);
        if ((*link)->ends_at) *link = (*link)->next_unsettled;
        else link = &(*link)->next_unsettled;
    }
    return link;
}

static struct handle *stream_of(void *stream) { return (long)stream > 2 ? stream : &default_stream; }

static struct work *queue(void *stream, struct work wanted) {
    LOCKED;
    struct work *work = malloc(sizeof *work);
    *work = wanted;
    work->queued_at = now();
    work->after[0] = stream_of(stream)->work;
    *settle_all() = stream_of(stream)->work = work;
    settle_all();
    return work;
}
static int queue_sleep(void *stream, double seconds) {
    devices[current].busy_until = later(devices[current].busy_until, now() + seconds);
    queue(stream, (struct work){.seconds = seconds});
    return OK;
}
static int queue_wait(void *stream, struct handle *event) {
    queue(stream, (struct work){.after[1] = event->work});
    return OK;
}

static int has_ended(struct work *work) {
    settle_all();
    return !work || (work->ends_at && work->ends_at <= now());
}
static int wait_for(struct work *work) {
    while (!has_ended(work)) usleep(200);
    return OK;
}
static int wait_for_all(void) {
    while (settle_all() != &unsettled) usleep(200);
    return wait_for(default_stream.work);
}

/* ---- Communicators. The ranks of one share a file. ---- */

struct meeting {
    volatile int joined[MOST_RANKS];
    struct arrival all[MOST_CALLS][MOST_RANKS], pair[MOST_RANKS][MOST_RANKS][MOST_CALLS][2];
};
struct communicator {
    struct meeting *meeting;
    int size, rank, calls, sent[MOST_RANKS], received[MOST_RANKS];
    struct work *last;
};
struct id { char text[128]; };

int ncclGetUniqueId(struct id *id) {
    snprintf(id->text, sizeof id->text, "nccl-%d-%f", getpid(), now());
    return OK;
}
int ncclCommInitRankConfig(struct communicator **out, int size, struct id id, int rank) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", getenv("STANDIN_LEDGER"), id.text);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (size > MOST_RANKS || ftruncate(file, sizeof(struct meeting))) return 2;
    struct meeting *meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    *out = malloc(sizeof **out);
    **out = (struct communicator){meeting, size, rank};
    if (!has_streams) queue(NULL, (struct work){.seconds = idle_at() - now()});
    has_streams = 1;
    meeting->joined[rank] = 1;
    for (int other = 0; other < size; other++)
        while (!meeting->joined[other]) usleep(200);
    unlink(path);
    return wait_until(now() + setting("STANDIN_NCCL_SECONDS", 0));
}
int ncclCommGetAsyncError(struct communicator *communicator, int *out) { *out = OK; return OK; }
int ncclCommCount(struct communicator *communicator, int *out) { *out = communicator->size; return OK; }
int ncclCommUserRank(struct communicator *communicator, int *out) { *out = communicator->rank; return OK; }
int ncclCommFinalize(struct communicator *communicator) { return wait_for(communicator->last); }
int ncclCommDestroy(struct communicator *communicator) { return wait_for(communicator->last); }
int ncclCommAbort(void) { return OK; }

/* ---- Calls. Those of one group start together. ---- */

static __thread struct {
    int depth, count;
    struct part parts[MOST_PARTS];
    struct communicator *communicator;
    void *stream;
} group;

int ncclGroupStart(void) { group.depth++; return OK; }
int ncclGroupEnd(void) {
    if (--group.depth || !group.count) return OK;
    size_t size = group.count * sizeof(struct part);
    struct work work = {.parts = memcpy(malloc(size), group.parts, size), .part_count = group.count};
    work.after[1] = group.communicator->last;
    group.communicator->last = queue(group.stream, work);
    group.count = 0;
    return OK;
}
static int add_part(struct communicator *communicator, void *stream, int number, struct part part) {
    if (number >= MOST_CALLS || group.count == MOST_PARTS) fputs("stand-in: too many calls\n", stderr), abort();
    ncclGroupStart();
    group.parts[group.count++] = part;
    group.communicator = communicator;
    group.stream = stream;
    return ncclGroupEnd();
}

enum call { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER };
static int collective(struct communicator *c, void *stream, enum call call, size_t count, int root) {
    int number = c->calls++;
    struct part part = {c->meeting->all[number], c->size, c->rank, count << 8 | root << 4 | call};
    return add_part(c, stream, number, part);
}
int ncclAllReduce(void *in, void *out, size_t n, int type, int op, void *c, void *stream) {
    return collective(c, stream, ALL_REDUCE, n, 0);
}
int ncclBcast(void *in, size_t n, int type, int root, void *c, void *stream) {
    return collective(c, stream, BROADCAST, n, root);
}
int ncclBroadcast(void *in, void *out, size_t n, int type, int root, void *c, void *stream) {
    return collective(c, stream, BROADCAST, n, root);
}
int ncclReduce(void *in, void *out, size_t n, int type, int op, int root, void *c, void *stream) {
    return collective(c, stream, REDUCE, n, root);
}
int ncclAllGather(void *in, void *out, size_t n, int type, void *c, void *stream) {
    return collective(c, stream, ALL_GATHER, n, 0);
}
int ncclReduceScatter(void *in, void *out, size_t n, int type, int op, void *c, void *stream) {
    return collective(c, stream, REDUCE_SCATTER, n, 0);
}
int ncclAlltoAll(void *in, void *out, size_t n, int type, void *c, void *stream) {
    return collective(c, stream, ALL_TO_ALL, n, 0);
}
int ncclGather(void *in, void *out, size_t n, int type, int root, void *c, void *stream) {
    return collective(c, stream, GATHER, n, root);
}
int ncclSend(void *in, size_t n, int type, int to, struct communicator *c, void *stream) {
    int number = c->sent[to]++;
    return add_part(c, stream, number, (struct part){c->meeting->pair[c->rank][to][number], 2, 0, n});
}
int ncclRecv(void *out, size_t n, int type, int from, struct communicator *c, void *stream) {
    int number = c->received[from]++;
    return add_part(c, stream, number, (struct part){c->meeting->pair[from][c->rank][number], 2, 1, n});
}
