/*
 * The rate of WRITEs for one thread and for THREADS (default 2), each with its own CQ and pair of QPs. This is a
 * benchmark: it checks the data, prints the rates and judges nothing. SIZE is the bytes in a WRITE (64), LIST the
 * WRITEs in a call (16), of which the last is signalled, and MILLISECONDS the length of a round (200).
 */
#include "threads.h"

#include "../scale/process.h"

enum { REPEATS = 5, DEPTH = 64, MOST_THREADS = 64 };

struct lane {
    _Alignas(128) struct link *writer, *target;
    size_t size;
    int list;
    double deadline;
    long written;
    pthread_t thread;
};

static void *write_until_the_deadline(void *argument)
{
    struct lane *lane = argument;
    struct link *link = lane->writer;
    struct request request = REQUEST(IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, lane->size), .remote = link->remote);
    struct ibv_send_wr list[DEPTH], *bad;
    struct ibv_wc wcs[DEPTH];
    for (int i = 0; i < lane->list; i++) {
        request.unsignalled = i + 1 < lane->list;
        list[i] = send_wr(link, &request);
        list[i].next = request.unsignalled ? &list[i + 1] : NULL;
    }
    long posted = 0, completed = 0;
    bool is_over = false;
    for (unsigned turn = 1; !is_over || completed < posted; turn++) {
        for (; !is_over && posted - completed < DEPTH / lane->list; posted++)
            REQUIRE(ibv_post_send(link->qp, list, &bad) == 0);
        int polled = ibv_poll_cq(link->send_cq, DEPTH, wcs);
        REQUIRE(polled >= 0);
        for (int i = 0; i < polled; i++, completed++)
            REQUIRE(wcs[i].status == IBV_WC_SUCCESS);
        is_over = is_over || (turn % 16 == 0 && now() > lane->deadline);
    }
    /* On iWARP only a READ shows that they have arrived. */
    PERFORM(link, IBV_WR_RDMA_READ, .remote = link->remote);
    lane->written = completed * lane->list;
    return NULL;
}

static double rate_of(struct lane *lanes, int threads, uint64_t seed)
{
    for (int i = 0; i < threads; i++)
        fill(lanes[i].writer->data, lanes[i].size, seed + i);
    double began = now(), written = 0;
    for (int i = 0; i < threads; i++) {
        lanes[i].deadline = began + number_from("MILLISECONDS", 200) / 1e3;
        CHECK_OK(pthread_create(&lanes[i].thread, NULL, write_until_the_deadline, &lanes[i]));
    }
    for (int i = 0; i < threads; i++) {
        CHECK_OK(pthread_join(lanes[i].thread, NULL));
        written += lanes[i].written;
    }
    double took = now() - began;
    for (int i = 0; i < threads; i++)
        expect_pattern(lanes[i].target->data, lanes[i].size, seed + i);
    return written / took;
}

static int ascending(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

SOLO(write_rate)
{
    int threads = number_from("THREADS", 2), list = number_from("LIST", 16);
    size_t size = side->options.buffer_size = number_from("SIZE", 64);
    CHECK(threads >= 1 && threads <= MOST_THREADS && list >= 1 && list <= DEPTH);
    struct lane lanes[MOST_THREADS];
    for (int i = 0; i < threads; i++) {
        side->options.send_cq = side->options.recv_cq = new_cq(side, DEPTH, NULL);
        lanes[i] = (struct lane){.writer = new_link(side), .target = new_link(side), .size = size, .list = list};
        join_links(lanes[i].writer, lanes[i].target);
    }
    double rates[2][REPEATS];
    for (int run = 0; run < 2 * REPEATS; run++)
        rates[run % 2][run / 2] = rate_of(lanes, run % 2 ? threads : 1, run * MOST_THREADS);
    for (int i = 0; i < 2; i++)
        qsort(rates[i], REPEATS, sizeof(double), ascending);
    double one = rates[0][REPEATS / 2], all = rates[1][REPEATS / 2];
    printf("     %zu bytes: 1 thread %.3f M/s, %d threads %.3f M/s, %.2f times\n", size, one / 1e6, threads, all / 1e6,
           all / one);
}
