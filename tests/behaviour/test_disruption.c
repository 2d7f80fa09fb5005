/* Transfers interrupted by deregistration, by a destroyed QP, and by a killed or stopped peer. */
#include "suite.h"

#include <signal.h>
#include <sys/wait.h>

enum { DEPTH = 4, SIZE = 256 * KIB + 8, SEED = 1 };

/* DEPTH requests at a time on the peer's first SIZE bytes, each from or to a slot of its own. */
struct stream {
    struct link *link;
    enum ibv_wr_opcode opcode;
    uint64_t posted, completed;
};

static void post_next(struct stream *stream)
{
    struct link *link = stream->link;
    size_t slot = stream->posted % DEPTH * SIZE;
    if (stream->opcode == IBV_WR_RDMA_READ)
        memset(link->data + slot, 0, SIZE);
    POST(link, stream->opcode, .id = stream->posted++, .local = part(link->buffer, slot, SIZE), .remote = link->remote);
}

static enum ibv_wc_status reap(struct stream *stream)
{
    struct ibv_wc wc = next_completion(stream->link->send_cq);
    CHECK_EQ(wc.wr_id, stream->completed++);
    if (wc.status == IBV_WC_SUCCESS && stream->opcode == IBV_WR_RDMA_READ)
        expect_pattern(stream->link->data + wc.wr_id % DEPTH * SIZE, SIZE, SEED);
    return wc.status;
}

static void flow(struct stream *stream, int requests)
{
    for (int i = 0; i < requests; i++) {
        CHECK_EQ(reap(stream), IBV_WC_SUCCESS);
        post_next(stream);
    }
}

/* Both sides call it. It returns on both once data flows, and the initiator has DEPTH requests out. */
static struct stream open_stream(struct side *side, enum ibv_wr_opcode opcode, bool initiator)
{
    side->options.buffer_size = DEPTH * SIZE;
    struct stream stream = {.link = connect_link(side), .opcode = opcode};
    for (int slot = 0; slot < DEPTH; slot++)
        fill(stream.link->data + slot * SIZE, SIZE, SEED);
    meet(side);
    while (initiator && stream.posted < DEPTH)
        post_next(&stream);
    flow(&stream, initiator ? 2 : 0);
    meet(side);
    return stream;
}

static bool ends_as(const struct link *link, enum ibv_wc_status status, enum ibv_wc_status expected)
{
    return status == expected || (status == IBV_WC_WR_FLUSH_ERR && is_terminated(link, expected));
}

static void flow_until(struct stream *stream, enum ibv_wc_status expected)
{
    enum ibv_wc_status status;
    for (struct wait wait = {0}; (status = reap(stream)) == IBV_WC_SUCCESS; wait.rounds = 1) {
        keep_waiting(&wait, "the stream to fail");
        post_next(stream);
    }
    if (!ends_as(stream->link, status, expected))
        fail("the stream ended with \"%s\", not \"%s\"", ibv_wc_status_str(status), ibv_wc_status_str(expected));
    /* A Terminate overtakes responses that are still to be sent, so the READ that it names may come later. */
    while (status == IBV_WC_WR_FLUSH_ERR && stream->completed < stream->posted)
        CHECK(ends_as(stream->link, status = reap(stream), expected));
    expect_flushed(stream->link->send_cq, stream->completed, stream->posted - 1);
}

/* From here on, a late WRITE shows in this memory, and a late READ shows it to the peer. */
static void withdraw(struct link *link, void *object)
{
    CHECK_OK(destroy(link->side, object));
    blank(link->data, SIZE);
}

PAIR(dereg_ends_remote_access_at_once, .cases = "write read")
{
    for (int round = 0; round < 6; round++) {
        struct stream stream = open_stream(side, case_opcode(side), side->requester);
        if (side->requester) {
            flow_until(&stream, IBV_WC_REM_ACCESS_ERR);
        } else {
            usleep(round * 70); /* to meet the stream at different points */
            withdraw(stream.link, stream.link->buffer->mr);
        }
        meet(side);
        if (!side->requester)
            expect_blank(stream.link->data, SIZE);
    }
}

static void retry_for_a_second(struct side *side)
{
    side->options.timeout = 15; /* 134 ms */
    side->options.retry_count = 6; /* rxe takes 7 to mean for ever */
}

PAIR(destroying_the_target_qp_ends_remote_access_at_once, .cases = "write read")
{
    retry_for_a_second(side);
    struct stream stream = open_stream(side, case_opcode(side), side->requester);
    if (side->requester)
        flow_until(&stream, IBV_WC_RETRY_EXC_ERR);
    else
        withdraw(stream.link, stream.link->qp);
    meet(side);
    if (!side->requester)
        expect_blank(stream.link->data, SIZE);
}

PAIR(destroying_a_reading_qp_frees_its_buffers_at_once)
{
    struct stream stream = open_stream(side, IBV_WR_RDMA_READ, side->requester);
    if (side->requester) {
        CHECK_OK(destroy(side, stream.link->qp));
        blank(stream.link->data, DEPTH * SIZE);
        settle();
        expect_blank(stream.link->data, DEPTH * SIZE);
    }
}

static void signal_peer(struct side *side, int signal)
{
    CHECK_OK(kill(side->peer_pid, signal));
    CHECK_EQ(waitpid(side->peer_pid, NULL, WUNTRACED), side->peer_pid);
    side->peer_killed = signal == SIGKILL;
}

PROCESS_PAIR(killed_peer_fails_a_stream, .cases = "write read")
{
    retry_for_a_second(side);
    struct stream stream = open_stream(side, case_opcode(side), side->requester);
    if (!side->requester)
        return; /* and waits there for the other side */
    signal_peer(side, SIGKILL);
    flow_until(&stream, IBV_WC_RETRY_EXC_ERR);
}

PROCESS_PAIR(killed_peer_fails_a_send, .needs = MANUAL_STATES | RNR, .cases = "first later waiting_on_rnr")
{
    retry_for_a_second(side);
    struct link *link = connect_link(side);
    if (is_case(side, "later"))
        send_marker(link);
    if (!side->requester)
        return;
    if (is_case(side, "waiting")) {
        POST(link, IBV_WR_SEND, .id = 1);
        settle();
    }
    signal_peer(side, SIGKILL);
    double killed = now();
    if (!is_case(side, "waiting"))
        POST(link, IBV_WR_SEND, .id = 1);
    expect_completion(link->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
    CHECK(now() - killed < 10); /* the specification allows four times the nominal second; the rest is for load */
    CHECK_EQ(state_of(link), IBV_QPS_ERR);
}

PROCESS_PAIR(killed_initiator_does_not_hold_up_the_target, .cases = "write read")
{
    struct stream stream = open_stream(side, case_opcode(side), !side->requester);
    while (!side->requester)
        flow(&stream, 1);
    signal_peer(side, SIGKILL);
    withdraw(stream.link, stream.link->buffer->mr);
    send_to_self(loop_link(side), 0);
    expect_blank(stream.link->data, SIZE);
}

/* An adapter goes on acknowledging while its process sits at a breakpoint. */
PROCESS_PAIR(stopped_peer_is_waited_for_and_blocks_nothing, .needs = STOPPED_PEER)
{
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    struct stream towards[2], from[2], abandoned[2];
    retry_for_a_second(side);
    for (int i = 0; i < 2; i++) {
        towards[i] = open_stream(side, opcodes[i], side->requester);
        abandoned[i] = open_stream(side, opcodes[i], side->requester);
        from[i] = open_stream(side, opcodes[i], !side->requester);
    }
    if (!side->requester) {
        /* Keeps both streams going, so as to be stopped in the middle of one. */
        int ended = 0;
        enum ibv_wc_status status;
        while ((status = reap(&from[ended])) == IBV_WC_SUCCESS) {
            post_next(&from[ended]);
            ended ^= 1;
        }
        CHECK(ends_as(from[ended].link, status, IBV_WC_REM_ACCESS_ERR));
        flow_until(&from[!ended], IBV_WC_REM_ACCESS_ERR);
        meet(side);
        return;
    }
    for (int i = 0; i < 2; i++) {
        flow(&towards[i], DEPTH);
        flow(&abandoned[i], DEPTH);
    }
    signal_peer(side, SIGSTOP);
    for (int i = 0; i < 2; i++) {
        /* These are certain to be outstanding while the peer is stopped. */
        POST(towards[i].link, opcodes[i], .id = towards[i].posted, .remote = towards[i].link->remote);
        withdraw(from[i].link, from[i].link->buffer->mr);
        CHECK_OK(destroy(side, abandoned[i].link->buffer->mr));
        CHECK_OK(destroy(side, abandoned[i].link->qp));
    }
    struct link *other = loop_link(side);
    for (double end = now() + 10; now() < end; usleep(100 * 1000)) {
        send_to_self(other, 0);
        next_completion(other->recv_cq);
    }
    CHECK_OK(kill(side->peer_pid, SIGCONT));
    for (int i = 0; i < 2; i++) {
        while (towards[i].completed < towards[i].posted)
            CHECK_EQ(reap(&towards[i]), IBV_WC_SUCCESS);
        expect_completion(towards[i].link->send_cq, towards[i].posted, IBV_WC_SUCCESS);
    }
    meet(side);
    for (int i = 0; i < 2; i++)
        expect_blank(from[i].link->data, SIZE);
}

/* Nothing acknowledges a datagram, so its completion cannot depend on its receiver for long. */
PROCESS_PAIR(stopped_peer_holds_up_no_datagrams, .types = UD)
{
    struct link *link = connect_link(side);
    if (!side->requester)
        return;
    for (int i = 0; i < 3000; i++) {
        if (i == 1000)
            signal_peer(side, SIGSTOP);
        PERFORM(link, IBV_WR_SEND, .id = i, .local = part(link->buffer, 0, 256));
    }
    CHECK_OK(kill(side->peer_pid, SIGCONT));
}
