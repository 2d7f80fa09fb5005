/* Eight threads a side share one QP, CQ and SRQ, while two more create and destroy things. */
#include "suite.h"

enum {
    WORKERS = 8,
    CHURNERS = 2,
    EACH = 250,
    TOTAL = WORKERS * EACH,
    WINDOW = 4,
    SLOTS = WORKERS * WINDOW,
    SLOT = 20 * KIB
};

/* The link's buffer holds SLOTS send slots and then SLOTS receive slots; a slot's number is its wr_id. */
struct crowd {
    struct link *link;
    atomic_int next_worker, sent, received;
    atomic_bool busy[SLOTS], seen[TOTAL];
};

static size_t size_of(uint32_t message) { return message % 50 ? 4 + message * 7 % 300 : SLOT; }

static bool finished(const struct crowd *crowd) { return crowd->sent == TOTAL && crowd->received == TOTAL; }

static void post_receive(struct link *link, uint64_t slot)
{
    CHECK_OK(try_shared_receive(link->qp->srq, slot, part(link->buffer, slot * SLOT, SLOT)));
}

static void check_message(struct crowd *crowd, const struct ibv_wc *wc)
{
    uint8_t *data = crowd->link->data + wc->wr_id * SLOT;
    uint32_t message;
    memcpy(&message, data, 4);
    CHECK(message < TOTAL && !atomic_exchange(&crowd->seen[message], true));
    CHECK_EQ(wc->byte_len, size_of(message));
    expect_pattern(data + 4, wc->byte_len - 4, message);
    post_receive(crowd->link, wc->wr_id);
    crowd->received++;
}

static bool poll_some(struct crowd *crowd)
{
    struct ibv_wc wcs[3];
    int polled = ibv_poll_cq(crowd->link->send_cq, COUNT(wcs), wcs);
    CHECK(polled >= 0);
    for (struct ibv_wc *wc = wcs; wc < wcs + polled; wc++) {
        CHECK_EQ(wc->status, IBV_WC_SUCCESS);
        CHECK_EQ(wc->opcode, wc->wr_id < SLOTS ? IBV_WC_SEND : IBV_WC_RECV);
        if (wc->opcode == IBV_WC_RECV) {
            check_message(crowd, wc);
        } else {
            CHECK(atomic_exchange(&crowd->busy[wc->wr_id], false));
            crowd->sent++;
        }
    }
    return polled > 0;
}

static void *work(void *argument)
{
    struct crowd *crowd = argument;
    struct link *link = crowd->link;
    int worker = crowd->next_worker++;
    for (uint32_t count = 0; count < EACH; count++) {
        uint32_t message = worker * EACH + count, slot = worker * WINDOW + count % WINDOW;
        while (crowd->busy[slot])
            AWAIT(poll_some(crowd) || !crowd->busy[slot]);
        crowd->busy[slot] = true;
        memcpy(link->data + slot * SLOT, &message, 4);
        fill(link->data + slot * SLOT + 4, size_of(message) - 4, message);
        POST(link, IBV_WR_SEND, .id = slot, .local = part(link->buffer, slot * SLOT, size_of(message)));
    }
    while (!finished(crowd))
        AWAIT(poll_some(crowd) || finished(crowd));
    return NULL;
}

static void *churn(void *argument)
{
    struct crowd *crowd = argument;
    struct link *link = crowd->link;
    do {
        struct ibv_mr *mr = ibv_reg_mr(link->qp->pd, link->data, SLOT, FULL_ACCESS);
        struct ibv_cq *cq = ibv_create_cq(link->qp->context, 4, NULL, NULL, 0);
        CHECK(mr && cq);
        struct ibv_qp_init_attr init = qp_init_attributes(link->side, cq, link->recv_cq);
        struct ibv_qp *qp = ibv_create_qp(link->qp->pd, &init);
        CHECK(qp && qp->qp_num != link->qp->qp_num);
        CHECK_OK(ibv_dereg_mr(mr));
        CHECK_OK(ibv_destroy_qp(qp));
        CHECK_OK(ibv_destroy_cq(cq));
        usleep(100);
    } while (!finished(crowd));
    return NULL;
}

PAIR(share_a_qp_cq_and_srq, .needs = SRQ | RNR)
{
    side->options.send_cq = side->options.recv_cq = new_cq(side, 2 * SLOTS, NULL);
    side->options.srq = new_srq(side, SLOTS);
    side->options.buffer_size = 2 * SLOTS * SLOT;
    struct crowd crowd = {.link = connect_link(side)};
    pthread_t threads[WORKERS + CHURNERS];
    for (int slot = SLOTS; slot < 2 * SLOTS; slot++)
        post_receive(crowd.link, slot);
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK_OK(pthread_create(&threads[i], NULL, i < CHURNERS ? churn : work, &crowd));
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    expect_empty(crowd.link->send_cq);
}

PAIR(many_qps_on_one_cq)
{
    enum { LINKS = 100 };
    struct link *links[LINKS];
    side->options.send_cq = new_cq(side, LINKS, NULL);
    side->options.recv_cq = new_cq(side, LINKS, NULL);
    side->options.buffer_size = 2 * KIB;
    for (int i = 0; i < LINKS; i++) {
        links[i] = connect_link(side);
        fill(links[i]->data, KIB, 2 * i + side->requester);
        RECEIVE(links[i], i, part(links[i]->buffer, KIB, KIB));
    }
    meet(side);
    for (int i = 0; i < LINKS; i++)
        POST(links[i], IBV_WR_SEND, .id = i, .local = part(links[i]->buffer, 0, KIB));
    for (int i = 0; i < 2 * LINKS; i++) {
        struct ibv_wc wc = next_completion(i % 2 ? side->options.send_cq : side->options.recv_cq);
        CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id < LINKS && wc.qp_num == links[wc.wr_id]->qp->qp_num);
    }
    for (int i = 0; i < LINKS; i++)
        expect_pattern(links[i]->data + KIB, KIB, 2 * i + !side->requester);
}
