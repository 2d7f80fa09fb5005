/*
 * send ROUNDS CQS BATCH
 *
 * In each round, one thread posts BATCH receives and a list of as many 8-byte SENDs between two RC queue pairs of one
 * context, and polls all their completions. The queue pairs share one CQ, or have one each.
 * Under callgrind, the difference between two numbers of rounds is what a message costs.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { DEPTH = 32 };

static uint64_t words[2];

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
    CHECK(qp);
    return qp;
}

static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer)
{
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(qp->context, 1, &port));
    struct ibv_qp_attr with = {
        .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num, .ah_attr = {.dlid = port.lid, .port_num = 1},
        .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
    };
    with.qp_state = IBV_QPS_INIT;
    CHECK(!ibv_modify_qp(qp, &with, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    with.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &with, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    with.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &with, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline void await(struct ibv_cq *cq, int count)
{
    struct ibv_wc completions[2 * DEPTH];
    while (count > 0) {
        int taken = ibv_poll_cq(cq, count, completions);
        CHECK(taken >= 0);
        for (int i = 0; i < taken; i++)
            CHECK(completions[i].status == IBV_WC_SUCCESS);
        count -= taken;
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    int rounds = atoi(argv[1]), cqs = atoi(argv[2]), batch = atoi(argv[3]);
    CHECK((cqs == 1 || cqs == 2) && batch >= 1 && batch <= DEPTH);

    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_cq *sender_cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0);
    struct ibv_cq *receiver_cq = cqs == 1 ? sender_cq : ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0);
    CHECK(mr && sender_cq && receiver_cq);
    struct ibv_qp *sender = create_qp(pd, sender_cq), *receiver = create_qp(pd, receiver_cq);
    connect_qp(sender, receiver);
    connect_qp(receiver, sender);

    struct ibv_sge from = {(uintptr_t)&words[0], 8, mr->lkey}, to = {(uintptr_t)&words[1], 8, mr->lkey};
    struct ibv_send_wr sends[DEPTH], *bad_send;
    struct ibv_recv_wr receives[DEPTH], *bad_receive;
    for (int i = 0; i < batch; i++) {
        int is_last = i == batch - 1;
        receives[i] = (struct ibv_recv_wr){.next = is_last ? NULL : &receives[i + 1], .sg_list = &to, .num_sge = 1};
        sends[i] = (struct ibv_send_wr){.next = is_last ? NULL : &sends[i + 1], .sg_list = &from, .num_sge = 1,
                                        .opcode = IBV_WR_SEND, .send_flags = is_last ? IBV_SEND_SIGNALED : 0};
    }

    for (int round = 1; round <= rounds; round++) {
        words[0] = round;
        CHECK(!ibv_post_recv(receiver, receives, &bad_receive));
        CHECK(!ibv_post_send(sender, sends, &bad_send));
        if (cqs == 1) {
            await(sender_cq, batch + 1);
        } else {
            await(receiver_cq, batch);
            await(sender_cq, 1);
        }
        CHECK(words[1] == words[0]);
    }
    return 0;
}
