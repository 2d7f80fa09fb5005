/* Regions that are paged on demand: they follow the mappings, and a missing page is an error completion. */
#include "suite.h"

enum { ON_DEMAND = FULL_ACCESS | IBV_ACCESS_ON_DEMAND, PAGE = 64 << 10, SIZE = 8 * PAGE };

static uint8_t *map_pages(void *where, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (where ? MAP_FIXED : 0);
    uint8_t *pages = mmap(where, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

/* Untouched pages, in a region of their own or in the implicit one, as the case says. */
static struct buffer paged_buffer(struct side *side)
{
    uint8_t *pages = map_pages(NULL, SIZE);
    struct ibv_mr *mr = strstr(side->case_name, "implicit") ? ibv_reg_mr(side->pd, NULL, SIZE_MAX, ON_DEMAND)
                                                            : ibv_reg_mr(side->pd, pages, SIZE, ON_DEMAND);
    return (struct buffer){.data = pages, .size = SIZE, .mr = own(side, KIND_MR, mr)};
}

static bool is_resident(uint8_t *page)
{
    unsigned char state;
    CHECK_OK(mincore(page, 1, &state));
    return state & 1;
}

PAIR(data_follows_the_mapping, .needs = PAGING,
     .cases = "explicit-send explicit-write explicit-read implicit-send implicit-write implicit-read")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    struct link *link = connect_link(side);
    struct buffer buffer = paged_buffer(side);
    struct remote remote = swap_remote(side, remote_of(&buffer));
    CHECK(!is_resident(buffer.data));
    bool has_source = side->requester != (opcode == IBV_WR_RDMA_READ);
    for (size_t size = 5, seed = 1; size < SIZE; size = 300 * size + 1, seed++) {
        map_pages(buffer.data, SIZE);
        if (has_source)
            fill(buffer.data + 3, size, seed);
        if (!side->requester && opcode == IBV_WR_SEND)
            RECEIVE(link, 1, part(&buffer, 3, size));
        meet(side);
        if (side->requester)
            PERFORM(link, opcode, .local = part(&buffer, 3, size), .remote = at(remote, 3));
        else if (opcode == IBV_WR_SEND)
            expect_receive(link, 1, size);
        send_marker(link);
        expect_pattern(buffer.data + 3, size, seed);
        expect_bytes(buffer.data + 3 + size, SIZE - 3 - size, 0);
    }
}

PAIR(atomic_finds_a_fresh_page, .needs = PAGING | ATOMICS)
{
    struct link *link = connect_link(side);
    struct buffer buffer = paged_buffer(side);
    struct remote remote = swap_remote(side, remote_of(&buffer));
    for (uint64_t sum = 0; sum < 10; sum += 5) {
        PERFORM(link, IBV_WR_ATOMIC_FETCH_AND_ADD, .local = part(&buffer, PAGE, 8), .remote = remote,
                .compare_or_add = 5);
        CHECK_EQ(*(uint64_t *)(buffer.data + PAGE), sum);
    }
}

/* Takes away the last page but one. A hole of one page is too small for another mapping to fill. */
static void spoil_the_end(struct side *side, const struct buffer *buffer)
{
    size_t page = sysconf(_SC_PAGESIZE);
    uint8_t *spoilt = buffer->data + SIZE - 2 * page;
    if (is_case(side, "unmapped")) {
        CHECK_OK(munmap(spoilt, page));
    } else if (is_case(side, "past_file")) {
        int empty = memfd_create("empty", 0);
        CHECK(mmap(spoilt, page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, empty, 0) == spoilt);
    } else {
        CHECK_OK(mprotect(spoilt, page, is_case(side, "read_only") ? PROT_READ : PROT_NONE));
    }
}

/* A message that ends in the page that is spoilt. */
static struct ibv_sge into_the_end(const struct side *side, const struct buffer *buffer)
{
    size_t size = is_atomic(case_opcode(side)) ? 8 : strstr(side->case_name, "long") ? SIZE / 2 : 64;
    return part(buffer, SIZE - 2 * sysconf(_SC_PAGESIZE) + 8 - size, size);
}

/* The request is carried out once while its pages are there. */
static void fail_on_a_missing_page(struct side *side, bool is_local, enum ibv_wc_status status)
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    struct link *link = connect_link(side);
    struct buffer buffer = paged_buffer(side);
    struct ibv_sge range = into_the_end(side, &buffer);
    struct remote remote = swap_remote(side, (struct remote){range.addr, buffer.mr->rkey});
    struct request request = REQUEST(opcode, .local = range, .remote = remote);
    bool receives = !side->requester && opcode == IBV_WR_SEND;
    if (receives)
        RECEIVE(link, 1, range);
    meet(side);
    if (side->requester)
        perform_request(link, request, IBV_WC_SUCCESS);
    if (receives)
        expect_receive(link, 1, range.length);
    send_marker(link);
    if (receives)
        RECEIVE(link, 2, range);
    if (side->requester == is_local)
        spoil_the_end(side, &buffer);
    meet(side);
    if (side->requester)
        perform_request(link, request, status);
    else if (!is_local && receives)
        expect_completion(link->recv_cq, 2, IBV_WC_LOC_PROT_ERR);
    else if (!is_local)
        expect_event(side, IBV_EVENT_QP_ACCESS_ERR, link->qp);
}

PAIR(missing_local_page, .needs = PAGING,
     .cases = "unmapped-send unmapped_long-write unmapped_implicit-read no_access-write read_only-read "
              "read_only_long-read read_only-atomic_add past_file-send")
{
    fail_on_a_missing_page(side, true, IBV_WC_LOC_PROT_ERR);
}

PAIR(missing_remote_page, .needs = PAGING,
     .cases = "unmapped-write unmapped_long-read unmapped_implicit-write no_access-read read_only-write "
              "read_only_long-write read_only_implicit-atomic_swap past_file-read")
{
    fail_on_a_missing_page(side, false, IBV_WC_REM_ACCESS_ERR);
}

PAIR(missing_receive_page, .needs = PAGING, .cases = "unmapped-send read_only_long-send no_access_implicit-send")
{
    fail_on_a_missing_page(side, false, IBV_WC_REM_OP_ERR);
}

SOLO(only_the_pages_that_are_used_must_be_there, .needs = PAGING)
{
    struct link *link = loop_link(side);
    struct buffer buffer = {.data = map_pages(NULL, SIZE)};
    fill(buffer.data, PAGE, 1);
    CHECK_OK(mprotect(buffer.data, PAGE, PROT_READ));
    CHECK_OK(mprotect(buffer.data + 2 * PAGE, SIZE - 2 * PAGE, PROT_NONE));
    buffer.mr = own(side, KIND_MR, ibv_reg_mr(side->pd, buffer.data, SIZE, ON_DEMAND));
    RECEIVE(link, 1, part(&buffer, PAGE, SIZE - PAGE));
    PERFORM(link, IBV_WR_SEND, .local = part(&buffer, 0, PAGE));
    expect_receive(link, 1, PAGE);
    expect_pattern(buffer.data + PAGE, PAGE, 1);
}

SOLO(implicit_region_ends_where_the_process_does, .needs = PAGING, .cases = "null kernel last")
{
    struct link *link = loop_link(side);
    struct ibv_mr *all = own(side, KIND_MR, ibv_reg_mr(side->pd, NULL, SIZE_MAX, ON_DEMAND));
    uint64_t address = is_case(side, "null") ? 0 : is_case(side, "kernel") ? 0xffff800000000000 : UINT64_MAX - 8;
    PERFORM_FAILS(IBV_WC_LOC_PROT_ERR, link, IBV_WR_RDMA_WRITE, .local = {address, 8, all->lkey},
                  .remote = link->remote);
}

static int advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, struct ibv_sge range)
{
    return ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &range, 1);
}

SOLO(advice_brings_pages_in, .needs = PAGING, .cases = "explicit implicit")
{
    struct buffer buffer = paged_buffer(side);
    madvise(buffer.data, SIZE, MADV_NOHUGEPAGE);
    CHECK_OK(advise(side->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, part(&buffer, 0, SIZE)));
    CHECK_OK(advise(side->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, part(&buffer, PAGE, PAGE)));
    CHECK(!is_resident(buffer.data) && is_resident(buffer.data + PAGE) && !is_resident(buffer.data + 2 * PAGE));
    CHECK_OK(mprotect(buffer.data, PAGE, PROT_READ));
    CHECK_OK(advise(side->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, part(&buffer, 0, SIZE)));
    struct ibv_sge all = part(&buffer, 0, SIZE);
    CHECK_EQ(advise(side->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, all), EFAULT);
    CHECK_OK(ibv_advise_mr(side->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, &all, 1));
}

/* The errors of ibv_advise_mr(3). */
SOLO(bad_advice_is_refused, .needs = PAGING)
{
    const enum ibv_advise_mr_advice prefetch = IBV_ADVISE_MR_ADVICE_PREFETCH;
    struct buffer *buffer = new_buffer(side, PAGE, IBV_ACCESS_ON_DEMAND);
    struct ibv_sge all = part(buffer, 0, PAGE);
    CHECK_OK(advise(side->pd, prefetch, all));
    CHECK_EQ(advise(side->pd, prefetch, part(buffer, 1, PAGE)), EFAULT);
    CHECK_EQ(advise(side->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, all), EPERM);
    CHECK_EQ(advise(new_pd(side), prefetch, all), EPERM);
    CHECK_EQ(advise(side->pd, prefetch, (struct ibv_sge){all.addr, 8, all.lkey ^ 1}), ENOENT);
    CHECK_EQ(advise(side->pd, prefetch, part(new_buffer(side, 8, 0), 0, 8)), EINVAL);
    CHECK_EQ(advise(side->pd, 99, all), EOPNOTSUPP);
    CHECK_EQ(ibv_advise_mr(side->pd, prefetch, 2, &all, 1), EINVAL);
}

SOLO(capabilities_name_atomic_write, .needs = PAGING | ATOMIC_WRITE)
{
    enum { ODP_ATOMIC_WRITE = 1 << 7 }; /* IBV_ODP_SUPPORT_ATOMIC_WRITE, which older headers lack */
    CHECK(side->extended.odp_caps.per_transport_caps.rc_odp_caps & ODP_ATOMIC_WRITE);
}
