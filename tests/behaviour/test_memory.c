/* Protection domains and memory regions. */
#include "suite.h"

SOLO(region_describes_itself)
{
    struct buffer *buffer = new_buffer(side, 1001, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
    const struct ibv_mr *mr = buffer->mr;
    CHECK(mr->addr == buffer->data && mr->length == 1001 && mr->pd == side->pd && mr->context == side->context);
    const struct ibv_mr *twin = own(side, KIND_MR, ibv_reg_mr(side->pd, buffer->data, 1001, FULL_ACCESS));
    CHECK(twin->lkey != mr->lkey && twin->rkey != mr->rkey);
}

SOLO(remote_changes_need_local_write)
{
    uint8_t *data = new_memory(side, 64)->data;
    CHECK_REFUSED(ibv_reg_mr(side->pd, data, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    CHECK_REFUSED(ibv_reg_mr(side->pd, data, 64, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    CHECK_REFUSED(ibv_reg_mr(side->pd, data, 64, 1 << 19), EINVAL);
    own(side, KIND_MR, ibv_reg_mr(side->pd, data, 64, IBV_ACCESS_REMOTE_READ));
    own(side, KIND_MR, ibv_reg_mr(side->pd, data, 64, 0));
}

SOLO(unusable_memory_is_refused, .cases = "hole read_only no_access")
{
    size_t page = sysconf(_SC_PAGESIZE);
    uint8_t *pages = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    own(side, KIND_MR, ibv_reg_mr(side->pd, pages, page, FULL_ACCESS));
    if (is_case(side, "hole"))
        CHECK_OK(munmap(pages + page, page));
    else
        CHECK_OK(mprotect(pages + page, page, is_case(side, "read_only") ? PROT_READ : PROT_NONE));
    CHECK_REFUSED(ibv_reg_mr(side->pd, pages, 3 * page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    CHECK_REFUSED(ibv_reg_mr(side->pd, pages, page + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    CHECK_REFUSED(ibv_reg_mr(side->pd, pages + 2 * page - 1, 2, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    if (is_case(side, "hole"))
        CHECK_REFUSED(ibv_reg_mr(side->pd, pages, 3 * page, IBV_ACCESS_REMOTE_READ), EFAULT);
    own(side, KIND_MR, ibv_reg_mr(side->pd, pages + 2 * page, page, FULL_ACCESS));
}

/* Linux refuses only a range that covers no page. */
SOLO(empty_region_must_lie_within_a_page)
{
    struct buffer *memory = new_memory(side, 64);
    own(side, KIND_MR, ibv_reg_mr(side->pd, memory->data, 0, FULL_ACCESS));
    CHECK_REFUSED(ibv_reg_mr(side->pd, memory->mapping, 0, FULL_ACCESS), EINVAL);
}

SOLO(range_that_wraps_is_refused) { CHECK(!ibv_reg_mr(side->pd, new_memory(side, 64)->data, SIZE_MAX, 0)); }

PAIR(read_only_memory_can_be_sent_and_read)
{
    static const uint8_t constant[] = "these bytes lie in a read-only segment";
    struct link *link = connect_link(side);
    struct buffer source = {.data = (uint8_t *)constant};
    source.mr = own(side, KIND_MR, ibv_reg_mr(side->pd, source.data, sizeof constant, IBV_ACCESS_REMOTE_READ));
    RECEIVE(link, 0, part(link->buffer, 0, sizeof constant));
    struct remote remote = swap_remote(side, remote_of(&source));
    PERFORM(link, IBV_WR_SEND, .local = part(&source, 0, sizeof constant));
    PERFORM(link, IBV_WR_RDMA_READ, .local = part(link->buffer, 100, sizeof constant), .remote = remote);
    expect_receive(link, 0, sizeof constant);
    CHECK_OK(memcmp(link->data, constant, sizeof constant));
    CHECK_OK(memcmp(link->data + 100, constant, sizeof constant));
}

SOLO(domain_in_use_is_busy, .cases = "mr qp srq")
{
    if (is_case(side, "srq") && !side->device.max_srq)
        skip("the device has no shared receive queues");
    struct ibv_cq *cq = new_cq(side, 8, NULL);
    struct ibv_qp_init_attr init = qp_init_attributes(side, cq, cq);
    void *user = is_case(side, "mr")   ? (void *)new_buffer(side, 8, 0)->mr
                 : is_case(side, "qp") ? own(side, KIND_QP, ibv_create_qp(side->pd, &init))
                                       : new_srq(side, 8);
    CHECK_EQ(destroy(side, side->pd), EBUSY);
    CHECK_OK(destroy(side, user));
    CHECK_OK(destroy(side, side->pd));
}

/* Local and remote addresses both count from the iova. */
PAIR(region_with_its_own_addresses, .cases = "iova iova_zero zero_based")
{
    enum { SIZE = 10000 };
    size_t page = sysconf(_SC_PAGESIZE);
    struct link *link = connect_link(side);
    struct buffer *memory = new_memory(side, SIZE + page);
    size_t lead = -(uintptr_t)memory->data % page; /* an iova keeps its address's offset in the page */
    uint8_t *start = memory->data + lead;
    uint64_t base = is_case(side, "iova_zero") || is_case(side, "zero_based") ? 0 : 0xabcd00000000;
    struct ibv_mr *mr =
        own(side, KIND_MR,
            is_case(side, "iova") ? ibv_reg_mr_iova(side->pd, start, SIZE, base, FULL_ACCESS)
                                  : ibv_reg_mr(side->pd, start, SIZE, FULL_ACCESS | IBV_ACCESS_ZERO_BASED));
    struct remote remote = swap_remote(side, (struct remote){base, mr->rkey});
    struct remote by_address = swap_remote(side, (struct remote){(uintptr_t)start, mr->rkey});
    if (side->requester) {
        fill(start + 5, 9000, 1);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = {base + 5, 9000, mr->lkey}, .remote = at(remote, SIZE - 9000));
        PERFORM(link, IBV_WR_RDMA_READ, .local = part(link->buffer, 0, 9000), .remote = at(remote, SIZE - 9000));
        expect_only(link->buffer, 0, 9000, 1);
        PERFORM_FAILS(IBV_WC_REM_ACCESS_ERR, link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, 8),
                      .remote = by_address);
    }
    meet(side);
    expect_only(memory, lead + (side->requester ? 5 : SIZE - 9000), 9000, 1);
}

PAIR(overlapping_region_outlives_its_twin)
{
    struct link *link = connect_link(side);
    CHECK_OK(ibv_dereg_mr(ibv_reg_mr(side->pd, link->data, 100, FULL_ACCESS)));
    meet(side);
    if (side->requester) {
        fill(link->data, 200, 1);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, 200), .remote = link->remote);
    }
    send_marker(link);
    expect_only(link->buffer, 0, 200, 1);
}
