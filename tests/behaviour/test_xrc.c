/* XRC: domains, their shared receive queues, and the two ends of a connection. */
#include "suite.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

enum { BOTH = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS };

static struct ibv_xrcd *open_domain(struct ibv_context *context, int file, int flags)
{
    return ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){BOTH, file, flags});
}

static struct ibv_xrcd *new_domain(struct side *side, int file)
{
    return own(side, KIND_XRCD, open_domain(side->context, file, O_CREAT));
}

static int new_file(void)
{
    int file = memfd_create("domain", 0);
    CHECK(file >= 0);
    return file;
}

struct queue {
    struct ibv_srq *srq;
    struct ibv_cq *cq;
    uint32_t number;
};

static struct queue new_queue(struct side *side, struct ibv_xrcd *domain)
{
    struct queue queue = {.cq = new_cq(side, 16, NULL)};
    struct ibv_srq_init_attr_ex init = {
        .attr = {.max_wr = 4, .max_sge = 1}, .srq_type = IBV_SRQT_XRC, .pd = side->options.pd, .xrcd = domain,
        .cq = queue.cq,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ};
    queue.srq = own(side, KIND_SRQ, ibv_create_srq_ex(side->context, &init));
    CHECK_OK(ibv_get_srq_num(queue.srq, &queue.number));
    return queue;
}

static struct ibv_qp *open_target(struct ibv_xrcd *domain, uint32_t number)
{
    struct ibv_qp_open_attr attr = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                                    .qp_num = number, .xrcd = domain, .qp_type = IBV_QPT_XRC_RECV};
    return ibv_open_qp(domain->context, &attr);
}

/* As most programs do, this gives both ends all of RC's attributes. */
static void bring_up(const struct link *link, struct ibv_qp *qp, uint32_t peer)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attributes = qp_attributes(link, state);
        attributes.dest_qp_num = peer;
        CHECK_OK(ibv_modify_qp(qp, &attributes, required_mask(IBV_QPT_RC, state)));
    }
}

/* A link whose `qp` is an initiator and whose `receiver` is a target. Without another side, the two are joined. */
static struct link *xrc_link(struct side *side, struct ibv_xrcd *domain)
{
    struct link *link = side->socket < 0 ? new_link(side) : introduce_link(side);
    struct ibv_qp_init_attr_ex initiator = {
        .qp_type = IBV_QPT_XRC_SEND, .send_cq = link->send_cq, .cap = side->options.cap, .pd = side->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS};
    struct ibv_qp_init_attr_ex target = {.qp_type = IBV_QPT_XRC_RECV, .xrcd = domain,
                                         .comp_mask = IBV_QP_INIT_ATTR_XRCD};
    link->qp = own(side, KIND_QP, ibv_create_qp_ex(side->context, &initiator));
    link->receiver = own(side, KIND_QP, ibv_create_qp_ex(side->context, &target));
    uint32_t peers[] = {link->qp->qp_num, link->receiver->qp_num};
    if (side->socket >= 0)
        exchange(side, peers, peers, sizeof peers);
    bring_up(link, link->qp, peers[1]);
    bring_up(link, link->receiver, peers[0]);
    return link;
}

static uint32_t swap_number(struct side *side, uint32_t number)
{
    exchange(side, &number, &number, sizeof number);
    return number;
}

static void expect_delivery(struct link *link, struct queue queue)
{
    CHECK_OK(try_shared_receive(queue.srq, 7, part(link->buffer, KIB, 8)));
    PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, 8), .srq = queue.number);
    CHECK_EQ(expect_completion(queue.cq, 7, IBV_WC_SUCCESS).byte_len, 8);
}

/* Each queue has a protection domain and a CQ of its own. */
PAIR(each_send_reaches_the_queue_that_it_names, .needs = XRC, .cases = "empty small large")
{
    size_t size = is_case(side, "large") ? 300 * KIB + 1 : is_case(side, "small") ? 61 : 0;
    struct ibv_xrcd *domain = new_domain(side, -1);
    side->options.buffer_size = 2 * size + 8;
    struct link *link = xrc_link(side, domain);
    struct queue queues[2];
    struct buffer *buffers[2];
    uint32_t numbers[2];
    for (int i = 0; i < 2; i++) {
        side->options.pd = new_pd(side);
        queues[i] = new_queue(side, domain);
        buffers[i] = new_buffer(side, size + 8, IBV_ACCESS_LOCAL_WRITE);
        CHECK_OK(try_shared_receive(queues[i].srq, i, part(buffers[i], 0, size + 8)));
        numbers[i] = swap_number(side, queues[i].number);
    }
    for (int i = 1; i >= 0; i--) {
        fill(link->data + i * size, size, i);
        POST(link, IBV_WR_SEND_WITH_IMM, .id = i, .local = part(link->buffer, i * size, size), .immediate = 70 + i,
             .srq = numbers[i]);
    }
    for (int i = 1; i >= 0; i--) {
        expect_completion(link->send_cq, i, IBV_WC_SUCCESS);
        struct ibv_wc wc = expect_completion(queues[i].cq, i, IBV_WC_SUCCESS);
        CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == size && wc.qp_num == link->receiver->qp_num);
        CHECK_EQ(be32toh(wc.imm_data), 70 + i);
        expect_only(buffers[i], 0, size, i);
        expect_empty(queues[i].cq);
    }
}

/* The long READ is still being answered when a request for the other queue arrives. */
PAIR(keys_count_in_the_named_queues_protection_domain, .needs = XRC | ATOMICS)
{
    enum { SIZE = 2 * MIB };
    struct ibv_xrcd *domain = new_domain(side, -1);
    side->options.buffer_size = 2 * SIZE;
    struct link *link = xrc_link(side, domain);
    uint32_t near = swap_number(side, new_queue(side, domain).number);
    side->options.pd = new_pd(side);
    struct queue queue = new_queue(side, domain);
    struct buffer *other = new_buffer(side, 64, FULL_ACCESS);
    memset(other->data, 0, 64);
    fill(link->data, SIZE, side->requester);
    CHECK_OK(try_shared_receive(queue.srq, 1, NOTHING));
    struct remote word = swap_remote(side, remote_of(other));
    uint32_t far = swap_number(side, queue.number);
    if (side->requester) {
        POST(link, IBV_WR_RDMA_READ, .id = 1, .local = part(link->buffer, SIZE, SIZE), .remote = link->remote,
             .srq = near);
        POST(link, IBV_WR_RDMA_WRITE_WITH_IMM, .id = 2, .local = part(link->buffer, 0, 40), .remote = at(word, 8),
             .srq = far);
        expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
        expect_completion(link->send_cq, 2, IBV_WC_SUCCESS);
        expect_pattern(link->data + SIZE, SIZE, 0);
        PERFORM(link, IBV_WR_ATOMIC_FETCH_AND_ADD, .local = part(link->buffer, 0, 8), .remote = word,
                .compare_or_add = 5, .srq = far);
        CHECK_EQ(*(uint64_t *)link->data, 0);
        PERFORM_FAILS(IBV_WC_REM_ACCESS_ERR, link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, 8),
                      .remote = word, .srq = near);
    } else {
        CHECK_EQ(expect_completion(queue.cq, 1, IBV_WC_SUCCESS).opcode, IBV_WC_RECV_RDMA_WITH_IMM);
        expect_event(side, IBV_EVENT_QP_ACCESS_ERR, link->receiver);
        CHECK_EQ(*(uint64_t *)other->data, 5);
        expect_pattern(other->data + 8, 40, 1);
    }
}

PAIR(send_waits_for_a_receive, .needs = XRC | RNR)
{
    struct ibv_xrcd *domain = new_domain(side, -1);
    struct link *link = xrc_link(side, domain);
    struct queue queue = new_queue(side, domain);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(link->qp);
    uint32_t number = swap_number(side, queue.number);
    fill(link->data, 60, 1);
    ibv_wr_start(qp);
    qp->wr_id = 3;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    ibv_wr_set_xrc_srqn(qp, number);
    ibv_wr_set_inline_data(qp, link->data, 60);
    CHECK_OK(ibv_wr_complete(qp));
    settle();
    expect_empty(link->send_cq);
    meet(side);
    CHECK_OK(try_shared_receive(queue.srq, 4, part(link->buffer, KIB, 60)));
    expect_completion(link->send_cq, 3, IBV_WC_SUCCESS);
    expect_completion(queue.cq, 4, IBV_WC_SUCCESS);
    expect_pattern(link->data + KIB, 60, 1);
}

SOLO(request_for_a_wrong_queue_fails_both_ends, .needs = XRC, .cases = "unknown destroyed other_domain")
{
    struct ibv_xrcd *domain = new_domain(side, -1);
    struct link *link = xrc_link(side, domain);
    struct queue queue = new_queue(side, is_case(side, "other") ? new_domain(side, -1) : domain);
    if (!is_case(side, "other"))
        expect_delivery(link, queue);
    CHECK_OK(try_shared_receive(queue.srq, 1, part(link->buffer, 2 * KIB, 8)));
    if (is_case(side, "destroyed"))
        CHECK_OK(destroy(side, queue.srq));
    fill(link->data, 8, 1);
    PERFORM_FAILS(IBV_WC_REM_INV_REQ_ERR, link, IBV_WR_SEND, .local = part(link->buffer, 0, 8),
                  .srq = queue.number ^ is_case(side, "unknown") << 23);
    expect_event(side, IBV_EVENT_QP_REQ_ERR, link->receiver);
    expect_empty(queue.cq);
    expect_blank(link->data + 2 * KIB, 8);
}

SOLO(small_receive_fails_its_target_and_spares_the_queue, .needs = XRC)
{
    struct ibv_xrcd *domain = new_domain(side, -1);
    struct link *link = xrc_link(side, domain), *other = xrc_link(side, domain);
    struct queue queue = new_queue(side, domain);
    CHECK_OK(try_shared_receive(queue.srq, 1, part(link->buffer, KIB, 8)));
    PERFORM_FAILS(IBV_WC_REM_INV_REQ_ERR, link, IBV_WR_SEND, .local = part(link->buffer, 0, 9), .srq = queue.number);
    CHECK_EQ(expect_completion(queue.cq, 1, IBV_WC_LOC_LEN_ERR).qp_num, link->receiver->qp_num);
    expect_delivery(other, queue);
}

SOLO(completions_belong_to_the_queue, .needs = XRC)
{
    struct ibv_xrcd *domain = new_domain(side, -1);
    struct link *link = xrc_link(side, domain);
    struct queue queue = new_queue(side, domain);
    for (int id = 0; id < 4; id++) {
        CHECK_OK(try_shared_receive(queue.srq, id, NOTHING));
        PERFORM(link, IBV_WR_SEND, .srq = queue.number);
    }
    CHECK_OK(destroy(side, link->receiver));
    CHECK_EQ(try_shared_receive(queue.srq, 4, NOTHING), ENOMEM);
    expect_completion(queue.cq, 0, IBV_WC_SUCCESS);
    CHECK_OK(try_shared_receive(queue.srq, 4, NOTHING));
    CHECK_EQ(destroy(side, queue.cq), EBUSY);
    CHECK_EQ(destroy(side, domain), EBUSY);
    CHECK_OK(destroy(side, queue.srq));
    expect_empty(queue.cq);
    CHECK_OK(destroy(side, domain));
}

SOLO(each_end_has_only_its_half, .needs = XRC)
{
    struct ibv_xrcd *domain = new_domain(side, -1);
    struct link *link = xrc_link(side, domain), reversed = *link;
    reversed.qp = link->receiver;
    reversed.receiver = link->qp;
    CHECK_EQ(try_receive(link, 1, NOTHING), EINVAL);
    CHECK_EQ(try_receive(&reversed, 1, NOTHING), EINVAL);
    CHECK_EQ(TRY_POST(&reversed, IBV_WR_SEND), EINVAL);
    side->options.srq = new_queue(side, domain).srq;
    struct ibv_qp_init_attr init = qp_init_attributes(side, link->send_cq, link->recv_cq);
    CHECK_REFUSED(ibv_create_qp(side->pd, &init), EINVAL);
}

SOLO(rc_and_xrc_do_not_hear_each_other, .needs = XRC, .cases = "to_target to_initiator from_initiator")
{
    side->options.timeout = 10;
    side->options.retry_count = 1;
    struct link *link = xrc_link(side, new_domain(side, -1)), *plain = new_link(side);
    struct ibv_qp *xrc = is_case(side, "to_target") ? link->receiver : link->qp;
    CHECK_OK(ibv_modify_qp(xrc, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE));
    bring_up(link, xrc, plain->qp->qp_num);
    bring_up(plain, plain->qp, xrc->qp_num);
    PERFORM_FAILS(IBV_WC_RETRY_EXC_ERR, is_case(side, "to") ? plain : link, IBV_WR_RDMA_WRITE);
}

SOLO(target_lasts_while_anyone_has_it_open, .needs = XRC)
{
    int file = new_file();
    struct side guest = {.type = IBV_QPT_RC, .case_name = "", .socket = -1};
    open_side(&guest, 0);
    struct ibv_xrcd *domain = new_domain(side, file), *guests = new_domain(&guest, file);
    struct link *link = xrc_link(side, domain);
    uint32_t number = link->receiver->qp_num;
    CHECK_REFUSED(open_target(new_domain(side, new_file()), number), EINVAL);
    CHECK_REFUSED(open_target(domain, link->qp->qp_num), EINVAL);
    struct ibv_qp *opened = own(&guest, KIND_QP, open_target(guests, number));
    CHECK(opened->qp_num == number && opened->qp_type == IBV_QPT_XRC_RECV);

    CHECK_OK(destroy(side, link->receiver));
    struct queue queue = new_queue(side, domain);
    expect_delivery(link, queue);
    struct ibv_qp *again = own(side, KIND_QP, open_target(domain, number));
    PERFORM_FAILS(IBV_WC_REM_INV_REQ_ERR, link, IBV_WR_SEND, .srq = queue.number ^ 1 << 23);
    expect_event(&guest, IBV_EVENT_QP_REQ_ERR, opened);
    expect_event(side, IBV_EVENT_QP_REQ_ERR, again);
    close_side(&guest);
    CHECK_OK(destroy(side, again));
    CHECK_REFUSED(open_target(domain, number), EINVAL);
}

/* The errno values are Linux's. */
SOLO(file_names_one_domain_for_all_processes, .needs = XRC)
{
    int file = new_file(), opened[2], done[2], status;
    char token;
    CHECK_REFUSED(open_domain(side->context, file, 0), EAGAIN);
    CHECK_REFUSED(open_domain(side->context, 1 << 20, O_CREAT), EBADF);
    CHECK(pipe(opened) == 0 && pipe(done) == 0);
    pid_t child = fork();
    if (child == 0) {
        close(done[1]);
        bool created = open_domain(ibv_open_device(side->context->device), file, O_CREAT | O_EXCL);
        _exit(!created || write(opened[1], "", 1) != 1 || read(done[0], &token, 1) != 0);
    }
    close(opened[1]);
    CHECK_EQ(read(opened[0], &token, 1), 1);
    CHECK_REFUSED(open_domain(side->context, file, O_CREAT | O_EXCL), EINVAL);
    struct ibv_xrcd *domain = own(side, KIND_XRCD, open_domain(side->context, file, 0));
    CHECK_OK(kill(child, SIGKILL));
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    CHECK_REFUSED(open_domain(side->context, file, O_CREAT | O_EXCL), EINVAL);
    CHECK_OK(destroy(side, domain));
    CHECK_REFUSED(open_domain(side->context, file, 0), EAGAIN);
    own(side, KIND_XRCD, open_domain(side->context, file, O_CREAT | O_EXCL));
}
