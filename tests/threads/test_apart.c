/* Threads that share a context and a PD, and nothing else. */
#include "threads.h"

static void use_own_queues(struct member *member)
{
    struct side *side = &member->side;
    struct ibv_cq *send_cq = new_cq(side, 16, NULL);
    struct link *link = link_on(side, send_cq, is_case(side, "two_cqs") ? new_cq(side, 16, NULL) : send_cq);
    drive_to_the_end(link, start_flow(link, 3 * EVERY_SIZE));
}

static int crew_size(const struct side *side) { return is_case(side, "crowd") ? 20 : 4; }

PAIR(each_has_its_own_queues, .cases = "one_cq two_cqs crowd")
{
    finish_crew(start_crew(side, crew_size(side), use_own_queues, NULL));
}

SOLO(they_talk_to_each_other, .cases = "one_cq two_cqs crowd")
{
    finish_crew(start_crew(side, crew_size(side), use_own_queues, NULL));
}

enum { RALLY = 200, BALL = 56 };

static void play_with_sends(struct link *link)
{
    RECEIVE(link, 0, part(link->buffer, KIB, BALL));
    meet(link->side);
    for (int hit = 0; hit < RALLY; hit++) {
        if (hit % 2 == link->side->requester) {
            expect_receive(link, 0, BALL);
            expect_pattern(link->data + KIB, BALL, hit);
            RECEIVE(link, 0, part(link->buffer, KIB, BALL));
        } else {
            fill(link->data, BALL, hit);
            PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, BALL));
        }
    }
}

/* The thread that waits makes no verbs call. */
static void play_with_writes(struct link *link)
{
    uint8_t expected[BALL];
    for (int hit = 0; hit < RALLY; hit++) {
        if (hit % 2 == link->side->requester) {
            fill(expected, BALL, hit);
            AWAIT(memcmp(link->data + KIB, expected, BALL) == 0);
        } else {
            fill(link->data, BALL, hit);
            PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, BALL), .remote = at(link->remote, KIB));
        }
    }
}

static void play(struct member *member)
{
    (case_opcode(&member->side) == IBV_WR_SEND ? play_with_sends : play_with_writes)(connect_link(&member->side));
}

SOLO(ping_pong, .cases = "send write") { finish_crew(start_crew(side, 2, play, NULL)); }

enum { LINKS_EACH = 10 };

static void make_use_and_destroy(struct member *member)
{
    struct side *side = &member->side;
    for (int generation = 0; generation < 3; generation++) {
        struct link *links[LINKS_EACH];
        struct flow *flows[LINKS_EACH];
        for (int i = 0; i < LINKS_EACH; i++) {
            struct ibv_cq *cq = new_cq(side, 16, NULL);
            flows[i] = start_flow(links[i] = link_on(side, cq, cq), 2 + i % EVERY_SIZE);
        }
        for (int i = 0; i < LINKS_EACH; i++)
            drive_to_the_end(links[i], flows[i]);
        destroy_owned(side);
    }
}

PAIR(forty_cqs_are_destroyed_and_made_again) { finish_crew(start_crew(side, 4, make_use_and_destroy, NULL)); }
