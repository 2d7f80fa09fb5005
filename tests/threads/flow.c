/*
 * Traffic in which every byte is checked. In each round both ends WRITE a pattern, READ it back and SEND it. An end
 * begins its next round once its SEND has completed and the other's has arrived, so it is at most one round ahead,
 * and two receives and two places for WRITEs are enough.
 */
#define FIXTURE
#include "threads.h"

enum { SLOT = FLOW_MEMORY / 6, SOURCE = 0, READ_BACK = SLOT, WRITTEN = 2 * SLOT, RECEIVED = 4 * SLOT };

static const size_t sizes[EVERY_SIZE] = {64, 32 * KIB, 1, 4 * KIB + 1, LARGEST, 8, 1000};

/* Stands before the pattern in a SEND. */
struct header {
    struct flow *receiver;
    int round;
    bool wants_to_end;
};

/* A wr_id points at one. On an SRQ, a flow's receive may take another flow's message. */
struct ticket {
    struct flow *flow;
    bool is_receive;
    size_t offset;
};

struct flow {
    struct link *link;
    struct buffer memory;
    struct contact {
        struct flow *flow;
        struct remote memory;
        uint32_t qp_number;
    } peer;
    struct ticket send, receives[2];
    atomic_int rounds, finished;
    atomic_bool has_ended;

    pthread_mutex_t lock; /* over the rest */
    int sent, received;
    bool wants_to_end, peer_wants_to_end[2];
};

static size_t size_of(int round) { return sizes[round % EVERY_SIZE]; }
static uint64_t seed_of(uint32_t qp_number, int round) { return qp_number * 1000003ull + round; }

static void post_receive(struct ticket *ticket)
{
    struct link *link = ticket->flow->link;
    struct ibv_sge room = part(&ticket->flow->memory, ticket->offset, SLOT);
    uint64_t id = (uintptr_t)ticket;
    REQUIRE_EQ(link->options.srq ? try_shared_receive(link->options.srq, id, room) : try_receive(link, id, room), 0);
}

static void begin_round(struct flow *flow)
{
    int round = flow->finished;
    size_t size = size_of(round), lead = sizeof(struct header);
    struct remote target = at(flow->peer.memory, WRITTEN + round % 2 * SLOT);
    flow->wants_to_end = round + 1 >= flow->rounds;
    memcpy(flow->memory.data + SOURCE, &(struct header){flow->peer.flow, round, flow->wants_to_end}, lead);
    fill(flow->memory.data + SOURCE + lead, size, seed_of(flow->link->qp->qp_num, round));
    POST(flow->link, IBV_WR_RDMA_WRITE, .id = (uintptr_t)&flow->send, .unsignalled = true,
         .local = part(&flow->memory, SOURCE + lead, size), .remote = target);
    POST(flow->link, IBV_WR_RDMA_READ, .id = (uintptr_t)&flow->send, .unsignalled = true,
         .local = part(&flow->memory, READ_BACK, size), .remote = target);
    POST(flow->link, IBV_WR_SEND, .id = (uintptr_t)&flow->send, .local = part(&flow->memory, SOURCE, lead + size));
}

static void go_on(struct flow *flow)
{
    if (flow->sent == flow->finished || flow->received == flow->finished)
        return;
    int round = flow->finished++;
    if (flow->wants_to_end && flow->peer_wants_to_end[round % 2])
        flow->has_ended = true;
    else
        begin_round(flow);
}

static void take_send(struct flow *flow, const struct ibv_wc *wc)
{
    pthread_mutex_lock(&flow->lock);
    int round = flow->sent++;
    note("the completion of round %d", round);
    CHECK(wc->opcode == IBV_WC_SEND && wc->qp_num == flow->link->qp->qp_num && round == flow->finished);
    expect_pattern(flow->memory.data + READ_BACK, size_of(round), seed_of(wc->qp_num, round));
    go_on(flow);
    pthread_mutex_unlock(&flow->lock);
}

static void take_receive(struct ticket *ticket, const struct ibv_wc *wc)
{
    uint8_t *message = ticket->flow->memory.data + ticket->offset;
    struct header header;
    memcpy(&header, message, sizeof header);
    CHECK(wc->opcode == IBV_WC_RECV && wc->byte_len == sizeof header + size_of(header.round));
    struct flow *flow = header.receiver;
    pthread_mutex_lock(&flow->lock);
    int round = flow->received++;
    uint64_t seed = seed_of(flow->peer.qp_number, round);
    note("the arrival of round %d", round);
    CHECK(header.round == round && wc->qp_num == flow->link->qp->qp_num);
    expect_pattern(message + sizeof header, size_of(round), seed);
    expect_pattern(flow->memory.data + WRITTEN + round % 2 * SLOT, size_of(round), seed);
    flow->peer_wants_to_end[round % 2] = header.wants_to_end;
    post_receive(ticket);
    go_on(flow);
    pthread_mutex_unlock(&flow->lock);
}

bool drive(struct ibv_cq *cq)
{
    struct ibv_wc wcs[4];
    int polled = ibv_poll_cq(cq, COUNT(wcs), wcs);
    CHECK(polled >= 0);
    for (struct ibv_wc *wc = wcs; wc < wcs + polled; wc++) {
        struct ticket *ticket = (struct ticket *)wc->wr_id;
        /* On iWARP, the other end's ibv_destroy_qp flushes what is left. */
        if (wc->status == IBV_WC_WR_FLUSH_ERR && ticket->is_receive && ticket->flow->has_ended)
            continue;
        CHECK_EQ(wc->status, IBV_WC_SUCCESS);
        if (ticket->is_receive)
            take_receive(ticket, wc);
        else
            take_send(ticket->flow, wc);
    }
    return polled > 0;
}

struct link *link_on(struct side *side, struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
    struct options before = side->options;
    side->options.send_cq = send_cq;
    side->options.recv_cq = recv_cq;
    side->options.buffer_size = FLOW_MEMORY;
    struct link *link = connect_link(side);
    side->options = before;
    return link;
}

struct flow *start_flow_in(struct link *link, int rounds, struct buffer memory)
{
    struct flow *flow = own(link->side, KIND_HEAP, malloc(sizeof *flow));
    *flow = (struct flow){.link = link, .memory = memory, .rounds = rounds, .lock = PTHREAD_MUTEX_INITIALIZER,
                          .send = {flow, false, 0}, .receives = {{flow, true, RECEIVED}, {flow, true, RECEIVED + SLOT}}};
    pthread_mutex_lock(&flow->lock);
    post_receive(&flow->receives[0]);
    post_receive(&flow->receives[1]);
    exchange(link->side, &(struct contact){flow, remote_of(&memory), link->qp->qp_num}, &flow->peer, sizeof flow->peer);
    begin_round(flow);
    pthread_mutex_unlock(&flow->lock);
    return flow;
}

struct flow *start_flow(struct link *link, int rounds) { return start_flow_in(link, rounds, *link->buffer); }

bool has_ended(const struct flow *flow) { return flow->has_ended; }

void await_rounds(struct flow *flow, int more)
{
    for (int goal = flow->finished + more, seen; (seen = flow->finished) < goal;)
        AWAIT(flow->finished > seen);
}

void end_flow(struct flow *flow)
{
    flow->rounds = 0;
    AWAIT(flow->has_ended);
}

void drive_to_the_end(struct link *link, struct flow *flow)
{
    while (!flow->has_ended)
        AWAIT(drive(link->send_cq) || drive(link->recv_cq));
}
