/* Windows, multicast and XRC, on queues that are tied to those of busy threads. */
#include "threads.h"

#include <fcntl.h>

enum { LENGTH = 3000 };

/* Each link receives on a poller's CQ, and has a send CQ that the test's own thread polls. */
static void start_beside(struct side *side, struct poller pollers[POLLERS], struct link *links[POLLERS])
{
    start_busy_pollers(side, pollers);
    for (int i = 0; i < POLLERS; i++)
        links[i] = link_on(side, NULL, pollers[i].cq);
}

/* The responder binds the window to the whole of `memory`. Returns what the requester is to use. */
static struct remote bind_window(struct link *link, struct ibv_mw *mw, struct buffer *memory)
{
    struct ibv_mw_bind_info info = {memory->mr, (uintptr_t)memory->data, memory->size, REMOTE_ACCESS};
    meet(link->side);
    if (!link->side->requester) {
        if (mw->type == IBV_MW_TYPE_1) {
            CHECK_OK(ibv_bind_mw(link->qp, mw, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, info}));
        } else {
            struct ibv_send_wr wr = {.wr_id = 1, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                     .bind_mw = {mw, ibv_inc_rkey(mw->rkey), info}}, *bad;
            CHECK_OK(ibv_post_send(link->qp, &wr, &bad));
            mw->rkey = wr.bind_mw.rkey;
        }
        expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
        CHECK(ibv_dereg_mr(memory->mr) != 0);
    }
    return swap_remote(link->side, (struct remote){info.addr, mw->rkey});
}

static void expect_access(struct link *link, struct remote window, struct buffer *memory, enum ibv_wc_status status)
{
    blank(memory->data, LENGTH);
    meet(link->side);
    if (link->side->requester) {
        fill(link->data, LENGTH, 1);
        PERFORM_FAILS(status, link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, LENGTH), .remote = window);
        if (status == IBV_WC_SUCCESS)
            PERFORM(link, IBV_WR_RDMA_READ, .local = part(memory, 0, LENGTH), .remote = window);
    }
    meet(link->side);
    expect_only(memory, 0, status == IBV_WC_SUCCESS ? LENGTH : 0, 1);
}

static struct buffer *new_window_memory(struct side *side)
{
    return new_buffer(side, LENGTH, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
}

PAIR(a_type_1_window_is_open_to_every_qp_until_it_is_rebound, .needs = WINDOWS)
{
    if (!(side->device.device_cap_flags & IBV_DEVICE_MEM_WINDOW))
        skip("the device has no windows of type 1");
    struct poller pollers[POLLERS];
    struct link *links[POLLERS];
    start_beside(side, pollers, links);
    struct buffer *memory = new_window_memory(side);
    struct ibv_mw *mw = own(side, KIND_MW, ibv_alloc_mw(side->pd, IBV_MW_TYPE_1));
    struct remote old = bind_window(links[2], mw, memory);
    for (int i = 0; i < POLLERS; i++)
        expect_access(links[i], old, memory, IBV_WC_SUCCESS);
    struct remote new = bind_window(links[1], mw, memory);
    for (int i = 0; i < POLLERS; i++) {
        expect_access(links[i], new, memory, IBV_WC_SUCCESS);
        expect_access(links[i], old, memory, IBV_WC_REM_ACCESS_ERR);
    }
    stop_pollers(side, pollers);
}

PAIR(a_type_2_window_moves_from_qp_to_qp, .needs = WINDOWS)
{
    struct poller pollers[POLLERS];
    struct link *links[POLLERS];
    start_beside(side, pollers, links);
    struct buffer *memory = new_window_memory(side);
    struct ibv_mw *mw = own(side, KIND_MW, ibv_alloc_mw(side->pd, IBV_MW_TYPE_2));
    struct remote window = {0};
    for (int i = 0; i < POLLERS; i++) {
        if (i > 0 && !side->requester)
            PERFORM(links[i - 1], IBV_WR_LOCAL_INV, .invalidate = mw->rkey);
        window = bind_window(links[i], mw, memory);
        expect_access(links[i], window, memory, IBV_WC_SUCCESS);
        if (i > 0)
            expect_access(links[i - 1], window, memory, IBV_WC_REM_ACCESS_ERR);
    }
    CHECK_OK(destroy(side, mw));
    expect_access(links[POLLERS - 1], window, memory, IBV_WC_REM_ACCESS_ERR);
    CHECK_OK(destroy(side, memory->mr));
    stop_pollers(side, pollers);
}

PAIR(a_multicast_reaches_every_member)
{
    if (!side->device.max_mcast_grp)
        skip("the device has no multicast");
    struct poller pollers[POLLERS];
    struct link *links[POLLERS], *members[POLLERS];
    start_beside(side, pollers, links);

    /* The group is this test's own: ::ffff:239.128.x.y on Ethernet. */
    uint32_t pids[2] = {getpid()};
    exchange(side, &pids[0], &pids[1], sizeof *pids);
    struct endpoint group = {.lid = 0xc001, .qp_number = 0xffffff};
    group.gid.global.subnet_prefix = side->port.link_layer == IBV_LINK_LAYER_ETHERNET ? 0 : htobe64(0xff0eull << 48);
    group.gid.global.interface_id = htobe64(0xffffef800000 | pids[side->requester]);

    side->type = IBV_QPT_UD;
    for (int i = 0; i < POLLERS; i++) {
        side->options.send_cq = links[i]->send_cq;
        advance(members[i] = new_link(side), IBV_QPS_RTS);
        struct ibv_ah_attr path = path_to(side, &group);
        path.is_global = true;
        members[i]->ah = own(side, KIND_AH, ibv_create_ah(side->pd, &path));
        members[i]->peer = group;
        CHECK_OK(ibv_attach_mcast(members[i]->qp, &group.gid, group.lid));
    }
    for (int sender = 0; sender < POLLERS; sender++) {
        for (int i = 0; i < POLLERS; i++)
            RECEIVE(members[i], sender, part(members[i]->buffer, KIB, GRH_SIZE + 200));
        meet(side);
        fill(members[sender]->data, 200, sender);
        if (side->requester)
            PERFORM(members[sender], IBV_WR_SEND, .local = part(members[sender]->buffer, 0, 200));
        for (int i = 0; i < POLLERS; i++) {
            expect_receive(members[i], sender, 200);
            expect_pattern(members[i]->data + KIB + GRH_SIZE, 200, sender);
        }
    }
    for (int i = 0; i < POLLERS; i++)
        CHECK_OK(ibv_detach_mcast(members[i]->qp, &group.gid, group.lid));
    stop_pollers(side, pollers);
}

/* A copy of `link`, whose QP is an XRC initiator that leads to a target in the other side's domain. */
static struct link xrc_initiator(struct link link, struct ibv_xrcd *domain)
{
    struct ibv_qp_init_attr_ex kinds[] = {
        {.qp_type = IBV_QPT_XRC_SEND, .send_cq = link.send_cq, .cap = link.options.cap, .pd = link.options.pd,
         .comp_mask = IBV_QP_INIT_ATTR_PD},
        {.qp_type = IBV_QPT_XRC_RECV, .xrcd = domain, .comp_mask = IBV_QP_INIT_ATTR_XRCD},
    };
    struct ibv_qp *qps[2];
    uint32_t numbers[2];
    for (int i = 0; i < 2; i++) {
        qps[i] = own(link.side, KIND_QP, ibv_create_qp_ex(link.side->context, &kinds[i]));
        numbers[i] = qps[i]->qp_num;
    }
    exchange(link.side, numbers, numbers, sizeof numbers);
    for (int i = 1; i >= 0; i--) {
        link.qp = qps[i];
        link.peer.qp_number = numbers[!i];
        advance(&link, IBV_QPS_RTS);
    }
    return link;
}

PAIR(each_xrc_initiator_reaches_each_srq, .needs = XRC)
{
    struct poller pollers[POLLERS];
    struct link *links[POLLERS], initiators[POLLERS];
    start_beside(side, pollers, links);
    struct ibv_xrcd_init_attr unshared = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    struct ibv_xrcd *domain = own(side, KIND_XRCD, ibv_open_xrcd(side->context, &unshared));
    struct ibv_srq *srqs[POLLERS];
    uint32_t numbers[POLLERS];
    for (int i = 0; i < POLLERS; i++) {
        struct ibv_srq_init_attr_ex init = {
            .attr = {.max_wr = 4, .max_sge = 1}, .srq_type = IBV_SRQT_XRC, .pd = side->pd, .xrcd = domain,
            .cq = links[i]->send_cq,
            .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ};
        srqs[i] = own(side, KIND_SRQ, ibv_create_srq_ex(side->context, &init));
        CHECK_OK(ibv_get_srq_num(srqs[i], &numbers[i]));
        initiators[i] = xrc_initiator(*links[i], domain);
    }
    exchange(side, numbers, numbers, sizeof numbers);
    for (int message = 0; message < POLLERS * POLLERS; message++) {
        int from = message / POLLERS, to = message % POLLERS;
        if (!side->requester)
            CHECK_OK(try_shared_receive(srqs[to], message, part(links[to]->buffer, 0, LENGTH)));
        meet(side);
        if (side->requester) {
            fill(links[from]->data, LENGTH, message);
            PERFORM(&initiators[from], IBV_WR_SEND, .local = part(links[from]->buffer, 0, LENGTH), .srq = numbers[to]);
        } else {
            CHECK_EQ(expect_completion(links[to]->send_cq, message, IBV_WC_SUCCESS).byte_len, LENGTH);
            expect_pattern(links[to]->data, LENGTH, message);
        }
    }
    stop_pollers(side, pollers);
}
