/* Queues that are larger than the memory that is left. */
#include "suite.h"

#include <sys/resource.h>

/* Leaves the process `room` more bytes of address space. Returns the limit that held before. */
static struct rlimit leave_only(size_t room)
{
    struct rlimit usual;
    size_t pages;
    if (strstr(getenv("LD_PRELOAD") ?: "", "vgpreload"))
        skip("valgrind shares the address space");
    FILE *sizes = fopen("/proc/self/statm", "r");
    CHECK(sizes && fscanf(sizes, "%zu", &pages) == 1 && fclose(sizes) == 0);
    CHECK_OK(getrlimit(RLIMIT_AS, &usual));
    CHECK_OK(setrlimit(RLIMIT_AS, &(struct rlimit){pages * getpagesize() + room, usual.rlim_max}));
    return usual;
}

/* Makes the largest queue of the case's kind, and returns 0 or the errno. */
static int try_largest(struct side *side, struct link *link)
{
    const struct ibv_device_attr *most = &side->device;
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = link->send_cq, .recv_cq = link->recv_cq, .qp_type = IBV_QPT_RC, .pd = side->pd,
        .cap = {most->max_qp_wr, most->max_qp_wr, most->max_sge, most->max_sge, 512},
        .send_ops_flags = IBV_QP_EX_WITH_SEND,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (is_case(side, "extended") ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0)};
    struct ibv_srq_init_attr srq = {.attr = {most->max_srq_wr, most->max_srq_sge}};
    if (is_case(side, "resized_cq"))
        return ibv_resize_cq(link->recv_cq, most->max_cqe);
    enum kind kind = is_case(side, "cq") ? KIND_CQ : is_case(side, "srq") ? KIND_SRQ : KIND_QP;
    void *queue = kind == KIND_CQ    ? (void *)ibv_create_cq(side->context, most->max_cqe, NULL, NULL, 0)
                  : kind == KIND_SRQ ? (void *)ibv_create_srq(side->pd, &srq) : ibv_create_qp_ex(side->context, &qp);
    return queue ? destroy(side, own(side, kind, queue)) : errno;
}

/* The room grows in steps, so that each of a queue's allocations is the one that fails. */
SOLO(largest_queue_is_refused_until_it_fits, .cases = "plain_qp extended_qp cq resized_cq srq")
{
    struct link *link = loop_link(side);
    for (size_t room = 2 * MIB;; room += 4 * MIB) {
        note("%zu MiB", room / MIB);
        struct rlimit usual = leave_only(room);
        int result = try_largest(side, link);
        CHECK_OK(setrlimit(RLIMIT_AS, &usual));
        if (result == 0 && room > 2 * MIB)
            break;
        CHECK_EQ(result, ENOMEM);
    }
    send_to_self(link, 0);
}
