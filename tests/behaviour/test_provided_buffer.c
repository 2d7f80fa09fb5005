/* Buffers from ibv_alloc_buf. Only rdma-core 65 has these calls, so they are declared here and found at run time. */
#include "suite.h"

#include <dlfcn.h>

enum { SIZE = 8192, WITH_ADDRESS = 1 << 1, WITH_DESCRIPTOR = 1 << 2, WITH_BUFFER = 1 << 5, ALLOW_UNPROTECTED = 1 << 2 };

/* struct ibv_mr_init_attr */
struct registration {
    size_t length;
    int access;
    uint64_t comp_mask, iova;
    void *addr;
    int fd;
    uint64_t fd_offset;
    void *dmah, *buf;
};

static void *(*alloc_buf)(struct ibv_pd *, size_t, void **);
static void (*free_buf)(void *);
static int (*export_buf)(void *);
static struct ibv_mr *(*reg_buf_mr)(struct ibv_pd *, void *, void *, size_t, int);
static struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, struct registration *);

static void *find(const char *name)
{
    void *function = dlsym(RTLD_DEFAULT, name);
    if (!function)
        skip("the library has no %s", name);
    return function;
}

static uint8_t *allocate(struct ibv_pd *pd, void **handle)
{
    alloc_buf = find("ibv_alloc_buf");
    free_buf = find("ibv_free_buf");
    export_buf = find("ibv_export_buf_dmabuf_fd");
    reg_buf_mr = find("ibv_reg_buf_mr");
    reg_mr_ex = find("ibv_reg_mr_ex");
    uint8_t *data = alloc_buf(pd, SIZE, handle);
    CHECK(data);
    return data;
}

static struct ibv_mr *try_register(const struct side *side, struct ibv_pd *pd, void *handle, void *start, size_t length)
{
    struct registration wanted = {length, FULL_ACCESS, WITH_ADDRESS | WITH_BUFFER, .addr = start, .buf = handle};
    return is_case(side, "extended") ? reg_mr_ex(pd, &wanted) : reg_buf_mr(pd, handle, start, length, FULL_ACCESS);
}

SOLO(a_part_is_registered_in_its_own_domain, .cases = "plain extended")
{
    void *handle;
    uint8_t *data = allocate(side->pd, &handle);
    CHECK_REFUSED(try_register(side, new_pd(side), handle, data, SIZE), EINVAL);
    CHECK_REFUSED(try_register(side, side->pd, handle, data + 1, SIZE), EINVAL);
    struct ibv_mr *mr = try_register(side, side->pd, handle, data + 100, KIB);
    CHECK(mr);
    struct link *link = loop_link(side);
    fill(link->data, KIB, 1);
    PERFORM(link, IBV_WR_RDMA_READ, .local = {(uintptr_t)data + 100, KIB, mr->lkey}, .remote = link->remote);
    expect_pattern(data + 100, KIB, 1);
    CHECK_OK(ibv_dereg_mr(mr));
    free_buf(handle);
}

SOLO(plain_memory_has_no_descriptor)
{
    void *handle;
    uint8_t *data = allocate(side->pd, &handle);
    CHECK(export_buf(handle) == -1 && errno == ENODATA);
    struct registration wanted = {SIZE, 0, WITH_ADDRESS | WITH_BUFFER | WITH_DESCRIPTOR, .addr = data, .buf = handle};
    CHECK_REFUSED(reg_mr_ex(side->pd, &wanted), EINVAL);
    wanted.comp_mask = WITH_BUFFER;
    CHECK_REFUSED(reg_mr_ex(side->pd, &wanted), EINVAL);
    free_buf(handle);
}

SOLO(a_domain_that_allows_unprotected_memory_gives_plain_memory)
{
    void *handle;
    find("ibv_alloc_buf");
    struct ibv_parent_domain_init_attr attr = {.pd = side->pd, .comp_mask = ALLOW_UNPROTECTED};
    struct ibv_pd *parent = own(side, KIND_PD, ibv_alloc_parent_domain(side->context, &attr));
    uint8_t *data = allocate(parent, &handle);
    CHECK_OK(destroy(side, own(side, KIND_MR, try_register(side, parent, handle, data, SIZE))));
    free_buf(handle);
}
