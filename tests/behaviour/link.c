/* Making queue pairs and connecting them. */
#define FIXTURE
#include "suite.h"

struct ibv_qp_init_attr qp_init_attributes(const struct side *side, struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
    return (struct ibv_qp_init_attr){.send_cq = send_cq, .recv_cq = recv_cq, .srq = side->options.srq,
                                     .cap = side->options.cap, .qp_type = side->type,
                                     .sq_sig_all = side->options.signal_all};
}

/* Leaves the granted capacities in link->options.cap. */
static struct ibv_qp *create_qp(struct link *link)
{
    struct options *options = &link->options;
    struct ibv_qp_init_attr init = qp_init_attributes(link->side, link->send_cq, link->recv_cq);
    init.qp_context = link;
    if (!options->send_ops) {
        struct ibv_qp *qp = ibv_create_qp(options->pd, &init);
        options->cap = init.cap;
        return qp;
    }
    struct ibv_qp_init_attr_ex extended = {
        .qp_context = link, .send_cq = init.send_cq, .recv_cq = init.recv_cq, .srq = init.srq, .cap = init.cap,
        .qp_type = init.qp_type, .sq_sig_all = init.sq_sig_all, .pd = options->pd, .send_ops_flags = options->send_ops,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS};
    struct ibv_qp *qp = ibv_create_qp_ex(link->side->context, &extended);
    if (!qp && errno == EOPNOTSUPP)
        skip("the device has no ibv_wr_* calls for these operations");
    options->cap = extended.cap;
    return qp;
}

static void learn_peer(struct link *link, struct endpoint peer)
{
    link->peer = peer;
    link->remote = peer.memory;
}

struct link *new_link(struct side *side)
{
    const struct options *options = &side->options;
    struct link *link = own(side, KIND_HEAP, calloc(1, sizeof *link));
    link->side = side;
    link->options = *options;
    link->send_cq = options->send_cq ? options->send_cq : new_cq(side, 4 * options->cap.max_send_wr, NULL);
    link->recv_cq = options->recv_cq ? options->recv_cq : new_cq(side, 4 * options->cap.max_recv_wr, NULL);
    /* The region first: the kernel tears a dead process down newest first, and the QP should go first. */
    link->buffer = new_buffer(side, options->buffer_size, options->mr_access);
    link->data = link->buffer->data;
    link->qp = link->receiver = own(side, KIND_QP, create_qp(link));
    link->header = side->type == IBV_QPT_UD ? GRH_SIZE : 0;
    link->self = (struct endpoint){side->gid, side->port.lid, link->qp->qp_num, options->psn, remote_of(link->buffer)};
    learn_peer(link, link->self);
    return link;
}

struct link *introduce_link(struct side *side)
{
    struct link *link = new_link(side);
    struct endpoint peer;
    exchange(side, &link->self, &peer, sizeof peer);
    learn_peer(link, peer);
    return link;
}

struct link *connect_link(struct side *side)
{
    struct link *link = introduce_link(side);
    if (is_iwarp(side))
        connect_by_address(link);
    else
        advance(link, IBV_QPS_RTS);
    meet(side);
    return link;
}

void join_links(struct link *one, struct link *other)
{
    learn_peer(one, other->self);
    learn_peer(other, one->self);
    if (is_iwarp(one->side))
        return join_by_address(one, other);
    advance(one, IBV_QPS_RTS);
    advance(other, IBV_QPS_RTS);
}

struct link *loop_link(struct side *side)
{
    struct link *link = new_link(side);
    if (!is_iwarp(side)) {
        advance(link, IBV_QPS_RTS);
        return link;
    }
    struct link twin = *link;
    link->receiver = twin.qp = own(side, KIND_QP, create_qp(&twin));
    join_by_address(link, &twin);
    return link;
}

struct ibv_ah_attr path_to(const struct side *side, const struct endpoint *peer)
{
    return (struct ibv_ah_attr){.dlid = peer->lid, .port_num = settings.port,
                                .is_global = side->port.link_layer == IBV_LINK_LAYER_ETHERNET,
                                .grh = {.dgid = peer->gid, .sgid_index = settings.gid_index, .hop_limit = 64}};
}

struct ibv_qp_attr qp_attributes(const struct link *link, enum ibv_qp_state state)
{
    const struct options *options = &link->options;
    return (struct ibv_qp_attr){
        .qp_state = state, .port_num = settings.port, .qkey = QKEY, .qp_access_flags = options->qp_access,
        .ah_attr = path_to(link->side, &link->peer), .path_mtu = options->mtu, .dest_qp_num = link->peer.qp_number,
        .rq_psn = link->peer.psn, .max_dest_rd_atomic = options->reads_in, .min_rnr_timer = options->rnr_timer,
        .sq_psn = link->self.psn, .timeout = options->timeout, .retry_cnt = options->retry_count,
        .rnr_retry = options->rnr_retry, .max_rd_atomic = options->reads_out};
}

/* The tables in ibv_modify_qp(3). */
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
    bool connected = type != IBV_QPT_UD, reliable = type == IBV_QPT_RC;
    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    case IBV_QPS_RTR:
        return IBV_QP_STATE | (connected ? IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN : 0) |
               (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    case IBV_QPS_RTS:
        return IBV_QP_STATE | IBV_QP_SQ_PSN |
               (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
    default:
        return IBV_QP_STATE;
    }
}

void advance(struct link *link, enum ibv_qp_state state)
{
    struct side *side = link->side;
    for (enum ibv_qp_state next = link->qp->state + 1; next <= state; next++) {
        struct ibv_qp_attr attributes = qp_attributes(link, next);
        REQUIRE_EQ(ibv_modify_qp(link->qp, &attributes, required_mask(side->type, next)), 0);
    }
    if (side->type == IBV_QPT_UD && !link->ah) {
        struct ibv_ah_attr path = path_to(side, &link->peer);
        link->ah = own(side, KIND_AH, ibv_create_ah(link->options.pd, &path));
    }
}

void set_state(struct link *link, enum ibv_qp_state state)
{
    REQUIRE_EQ(ibv_modify_qp(link->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE), 0);
}

enum ibv_qp_state state_of(const struct link *link)
{
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr init;
    REQUIRE_EQ(ibv_query_qp(link->qp, &attributes, IBV_QP_STATE, &init), 0);
    return attributes.qp_state;
}

size_t mtu_bytes(const struct link *link) { return (size_t)128 << link->options.mtu; }
