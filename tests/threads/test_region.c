/* One region that every thread uses, while another thread changes what is registered or mapped. */
#include "threads.h"

PAIR(others_come_and_go_over_the_same_memory)
{
    struct buffer *all = new_buffer(side, POLLERS * FLOW_MEMORY, FULL_ACCESS);
    struct poller pollers[POLLERS];
    start_pollers(side, pollers);
    for (int i = 0; i < POLLERS; i++) {
        struct buffer slice = {.data = all->data + i * FLOW_MEMORY, .size = FLOW_MEMORY, .mr = all->mr};
        pollers[i].flow = start_flow_in(link_on(side, pollers[i].cq, pollers[i].cq), ENDLESS, slice);
    }
    /* So many at once that a table of keys has to grow. */
    struct ibv_mr *others[1500];
    for (int wave = 0; wave < 2; wave++) {
        for (size_t i = 0; i < COUNT(others); i++)
            CHECK((others[i] = ibv_reg_mr(side->pd, all->data + i * KIB, 4 * KIB, FULL_ACCESS)));
        await_rounds(pollers[wave].flow, 2);
        for (size_t i = 0; i < COUNT(others); i++)
            CHECK_OK(ibv_dereg_mr(others[i]));
    }
    stop_pollers(side, pollers);
}

enum { THREADS = 4, SLICE = 128 * KIB };

struct target {
    struct remote region;
    enum ibv_wc_status outcome; /* of each thread's last request */
    atomic_int rounds[THREADS];
    atomic_bool must_stop;
};

/* A responder's thread polls, so that it is the one to serve its queue pair, until the requester's has finished. */
static void serve(struct link *link)
{
    for (unsigned in_vain = 0; !readable(link->side->socket, 0); rest(&in_vain))
        expect_empty(link->recv_cq);
}

/* Until the target says stop, or a request fails, which it returns. */
static enum ibv_wc_status write_and_read_back(struct link *link, struct target *target, int index)
{
    struct remote slice = at(target->region, index * SLICE);
    for (int round = 0; !target->must_stop; target->rounds[index] = ++round) {
        size_t size = round % 2 ? SLICE : 64;
        fill(link->data, size, round * THREADS + index);
        POST(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, size), .remote = slice);
        POST(link, IBV_WR_RDMA_READ, .local = part(link->buffer, SLICE, size), .remote = slice);
        for (int i = 0; i < 2; i++) {
            enum ibv_wc_status status = next_completion(link->send_cq).status;
            if (status != IBV_WC_SUCCESS)
                return status;
        }
        expect_pattern(link->data + SLICE, size, round * THREADS + index);
    }
    return IBV_WC_SUCCESS;
}

static void use_target(struct member *member)
{
    struct side *side = &member->side;
    side->options.buffer_size = 2 * SLICE;
    struct link *link = connect_link(side);
    if (!side->requester)
        return serve(link);
    struct target *target = member->shared;
    enum ibv_wc_status status = write_and_read_back(link, target, member->index);
    if (status != IBV_WC_WR_FLUSH_ERR || !is_terminated(link, target->outcome))
        CHECK_EQ(status, target->outcome);
}

/* Returns on both sides once each of the requester's threads has made further rounds. */
static void await_use(struct side *side, struct target *target)
{
    meet(side);
    for (int i = 0; side->requester && i < THREADS; i++) {
        int goal = target->rounds[i] + 3;
        AWAIT(target->rounds[i] >= goal);
    }
    meet(side);
}

PAIR(nothing_is_written_once_it_is_deregistered)
{
    for (int round = 0; round < 3; round++) {
        struct buffer *region = new_buffer(side, THREADS * SLICE, FULL_ACCESS);
        struct target target = {.region = swap_remote(side, remote_of(region)), .outcome = IBV_WC_REM_ACCESS_ERR};
        struct crew *crew = start_crew(side, THREADS, use_target, &target);
        await_use(side, &target);
        CHECK_OK(destroy(side, region->mr));
        blank(region->data, region->size);
        /* It may take the old one's place in a table, but not its key. */
        region->mr = own(side, KIND_MR, ibv_reg_mr(side->pd, region->data, region->size, FULL_ACCESS));
        finish_crew(crew);
        expect_blank(region->data, region->size);
    }
}

PAIR(it_keeps_its_pages_when_they_are_unmapped, .cases = "munmap mmap")
{
    enum { SIZE = THREADS * SLICE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };
    struct buffer region = {.data = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, PRIVATE, -1, 0)};
    CHECK(region.data != MAP_FAILED);
    region.mr = own(side, KIND_MR, ibv_reg_mr(side->pd, region.data, SIZE, FULL_ACCESS));
    struct target target = {.region = swap_remote(side, remote_of(&region))};
    struct crew *crew = start_crew(side, THREADS, use_target, &target);
    await_use(side, &target);
    if (is_case(side, "munmap"))
        CHECK_OK(munmap(region.data, SIZE));
    int flags = is_case(side, "mmap") ? PRIVATE | MAP_FIXED : PRIVATE;
    uint8_t *successor = mmap(region.data, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(successor != MAP_FAILED);
    blank(successor, SIZE);
    await_use(side, &target);
    target.must_stop = true;
    finish_crew(crew);
    expect_blank(successor, SIZE);
}
