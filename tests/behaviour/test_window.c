/* Memory windows of type 1 and 2. The responder binds them and the requester uses them. */
#include "suite.h"

enum { START = 4000, LENGTH = 3000, READ_WRITE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

struct window {
    struct link *link;
    struct ibv_mw *mw;
    uint32_t rkey;
};

/* The link's region has no remote right of its own. Cases begin with the window's type. */
static struct window new_window(struct side *side)
{
    enum ibv_mw_type type = is_case(side, "type1") ? IBV_MW_TYPE_1 : IBV_MW_TYPE_2;
    unsigned type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if (!(side->device.device_cap_flags & (type == IBV_MW_TYPE_1 ? IBV_DEVICE_MEM_WINDOW : type_2)))
        skip("the device has no windows of type %d", type);
    side->options.mr_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
    struct ibv_mw *mw = own(side, KIND_MW, ibv_alloc_mw(side->pd, type));
    CHECK(mw->type == type && mw->pd == side->pd);
    return (struct window){connect_link(side), mw, mw->rkey};
}

static bool has_fault(const struct side *side, const char *fault) { return strstr(side->case_name, fault); }

static struct ibv_mw_bind_info range(const struct buffer *buffer, size_t start, size_t length, unsigned access)
{
    return (struct ibv_mw_bind_info){buffer->mr, (uintptr_t)buffer->data + start, length, access};
}

static void bind_window(struct window *window, struct ibv_mw_bind_info info, enum ibv_wc_status status)
{
    uint32_t old_key = window->rkey;
    if (window->mw->type == IBV_MW_TYPE_1) {
        struct ibv_mw_bind bind = {.wr_id = 5, .send_flags = IBV_SEND_SIGNALED, .bind_info = info};
        CHECK_OK(ibv_bind_mw(window->link->qp, window->mw, &bind));
        window->rkey = window->mw->rkey;
        CHECK(window->rkey != old_key);
    } else {
        window->rkey = ibv_inc_rkey(old_key);
        struct ibv_send_wr wr = {.wr_id = 5, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                 .bind_mw = {window->mw, window->rkey, info}}, *bad;
        CHECK_OK(ibv_post_send(window->link->qp, &wr, &bad));
        window->mw->rkey = window->rkey; /* for type 2, keeping this current is up to the program */
    }
    struct ibv_wc wc = expect_completion(window->link->send_cq, 5, status);
    CHECK(status != IBV_WC_SUCCESS || wc.opcode == IBV_WC_BIND_MW);
}

static struct remote offer(struct window *window, size_t start, unsigned access)
{
    struct link *link = window->link;
    meet(link->side);
    if (!link->side->requester)
        bind_window(window, range(link->buffer, start, LENGTH, access), IBV_WC_SUCCESS);
    uint64_t address = access & IBV_ACCESS_ZERO_BASED ? 0 : (uintptr_t)link->data + start;
    return swap_remote(link->side, (struct remote){address, window->rkey});
}

static void expect_open(struct link *link, struct remote remote, size_t start)
{
    if (link->side->requester) {
        fill(link->data, LENGTH, start);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, LENGTH), .remote = remote);
        PERFORM(link, IBV_WR_RDMA_READ, .local = part(link->buffer, start, LENGTH), .remote = remote);
        blank(link->data, LENGTH);
    }
    meet(link->side);
    expect_only(link->buffer, start, LENGTH, start);
    blank(link->data, link->buffer->size);
    meet(link->side);
}

static void expect_shut(struct link *link, enum ibv_wr_opcode opcode, struct remote remote)
{
    meet(link->side);
    if (link->side->requester) {
        fill(link->data, 8, 1);
        PERFORM_FAILS(IBV_WC_REM_ACCESS_ERR, link, opcode, .local = part(link->buffer, 0, 8), .remote = remote);
    }
    meet(link->side);
    expect_only(link->buffer, 0, link->side->requester ? 8 : 0, 1);
}

PAIR(grants_its_range_and_no_more, .needs = WINDOWS,
     .cases = "type1-before type1-after type1-region_key type2-before type2-after")
{
    struct window window = new_window(side);
    struct remote remote = offer(&window, START, READ_WRITE);
    expect_open(window.link, remote, START);
    if (has_fault(side, "region_key"))
        remote.rkey = window.link->remote.rkey;
    else
        remote = at(remote, has_fault(side, "before") ? -1 : LENGTH - 7);
    expect_shut(window.link, IBV_WR_RDMA_WRITE, remote);
}

PAIR(grants_only_its_rights, .needs = WINDOWS, .cases = "type1-write type1-read type2-write type2-atomic_add")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    struct window window = new_window(side);
    unsigned access = opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
    expect_shut(window.link, opcode, offer(&window, START, access));
}

PAIR(zero_based, .needs = WINDOWS, .cases = "type2")
{
    struct window window = new_window(side);
    expect_open(window.link, offer(&window, START, READ_WRITE | IBV_ACCESS_ZERO_BASED), START);
}

PAIR(unbound_grants_nothing, .needs = WINDOWS, .cases = "type1 type2")
{
    struct window window = new_window(side);
    expect_shut(window.link, IBV_WR_RDMA_WRITE,
                swap_remote(side, (struct remote){(uintptr_t)window.link->data, window.rkey}));
}

PAIR(rebinding_retires_the_old_key, .needs = WINDOWS, .cases = "type1 type2")
{
    struct window window = new_window(side);
    struct remote old = offer(&window, START, READ_WRITE);
    if (!side->requester && window.mw->type == IBV_MW_TYPE_2)
        PERFORM(window.link, IBV_WR_LOCAL_INV, .invalidate = window.rkey);
    struct remote moved = offer(&window, 2 * START, READ_WRITE);
    expect_open(window.link, moved, 2 * START);
    expect_shut(window.link, IBV_WR_RDMA_WRITE, (struct remote){moved.address, old.rkey});
}

PAIR(revoked, .needs = WINDOWS, .cases = "type1-empty_bind type1-dealloc type2-dealloc type2-local type2-remote")
{
    struct window window = new_window(side);
    struct link *link = window.link;
    RECEIVE(link, 1, part(link->buffer, 0, 8));
    struct remote remote = offer(&window, START, READ_WRITE);
    expect_open(link, remote, START);
    if (side->requester) {
        if (has_fault(side, "remote"))
            PERFORM(link, IBV_WR_SEND_WITH_INV, .local = part(link->buffer, 0, 8), .invalidate = remote.rkey);
    } else if (has_fault(side, "remote")) {
        struct ibv_wc wc = expect_receive(link, 1, 8);
        CHECK_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
        CHECK_EQ(wc.invalidated_rkey, window.rkey);
    } else if (has_fault(side, "local")) {
        PERFORM(link, IBV_WR_LOCAL_INV, .invalidate = window.rkey);
    } else if (has_fault(side, "dealloc")) {
        CHECK_OK(destroy(side, window.mw));
    } else {
        bind_window(&window, range(link->buffer, 0, 0, 0), IBV_WC_SUCCESS);
    }
    expect_shut(link, IBV_WR_RDMA_WRITE, remote);
    CHECK_OK(destroy(side, link->buffer->mr));
}

PAIR(only_type_2_is_tied_to_its_qp, .needs = WINDOWS, .cases = "type1 type2")
{
    struct window window = new_window(side);
    struct link *other = connect_link(side);
    struct remote remote = offer(&window, START, READ_WRITE);
    enum ibv_wc_status status = window.mw->type == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR;
    if (side->requester)
        PERFORM_FAILS(status, other, IBV_WR_RDMA_READ, .local = part(other->buffer, 0, 8), .remote = remote);
    expect_open(window.link, remote, START);
}

PAIR(only_the_qp_that_bound_it_invalidates_it, .needs = WINDOWS, .cases = "type2-local_inv type2-send_inv")
{
    struct window window = new_window(side);
    struct link *other = connect_link(side);
    RECEIVE(other, 1, NOTHING);
    struct remote remote = offer(&window, START, READ_WRITE);
    if (case_opcode(side) == IBV_WR_LOCAL_INV) {
        if (!side->requester)
            PERFORM_FAILS(IBV_WC_MW_BIND_ERR, other, IBV_WR_LOCAL_INV, .invalidate = window.rkey);
    } else if (side->requester) {
        POST(other, IBV_WR_SEND_WITH_INV, .invalidate = remote.rkey);
    } else {
        CHECK(next_completion(other->recv_cq).status != IBV_WC_SUCCESS);
    }
    meet(side);
    expect_open(window.link, remote, START);
}

PAIR(keeps_its_region_registered, .needs = WINDOWS, .cases = "type1 type2")
{
    struct window window = new_window(side);
    struct remote remote = offer(&window, START, READ_WRITE);
    if (!side->requester)
        CHECK(destroy(side, window.link->buffer->mr) != 0);
    meet(side);
    expect_open(window.link, remote, START);
}

PAIR(bad_bind, .needs = WINDOWS,
     .cases = "type1-before type1-after type1-no_bind_right type1-no_local_write type2-after type2-no_bind_right "
              "type2-still_bound")
{
    struct window window = new_window(side);
    if (side->requester)
        return;
    int access = has_fault(side, "no_bind_right")    ? IBV_ACCESS_LOCAL_WRITE
                 : has_fault(side, "no_local_write") ? IBV_ACCESS_MW_BIND : side->options.mr_access;
    size_t start = has_fault(side, "before") ? -1 : has_fault(side, "after");
    struct ibv_mw_bind_info info = range(new_buffer(side, LENGTH, access), start, LENGTH, READ_WRITE);
    if (has_fault(side, "still_bound"))
        bind_window(&window, info, IBV_WC_SUCCESS);
    bind_window(&window, info, IBV_WC_MW_BIND_ERR);
    PERFORM_FAILS(IBV_WC_WR_FLUSH_ERR, window.link, IBV_WR_SEND, .id = 6);
    CHECK_EQ(state_of(window.link), IBV_QPS_ERR);
}

PAIR(bind_mw_call_is_for_type_1, .needs = WINDOWS, .cases = "type2")
{
    struct window window = new_window(side);
    struct ibv_mw_bind bind = {.bind_info = range(window.link->buffer, 0, 8, READ_WRITE)};
    CHECK_EQ(ibv_bind_mw(window.link->qp, window.mw, &bind), EINVAL);
}
