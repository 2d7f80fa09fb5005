/* Fetch-and-add and compare-and-swap. */
#include "suite.h"

static uint64_t *words(const struct link *link) { return (uint64_t *)link->data; }

PAIR(results, .needs = ATOMICS)
{
    const uint64_t start = 0x01020304fffffffe, other = 0x8877665544332211;
    const struct {
        enum ibv_wr_opcode opcode;
        uint64_t compare_or_add, swap, after;
    } steps[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, start},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 3, 0, start + 3},
        {IBV_WR_ATOMIC_CMP_AND_SWP, start, other, start + 3},
        {IBV_WR_ATOMIC_CMP_AND_SWP, (start + 3) ^ 1ull << 63, other, start + 3},
        {IBV_WR_ATOMIC_CMP_AND_SWP, start + 3, other, other},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, -other + 1, 0, 1},
    };
    struct link *link = connect_link(side);
    words(link)[1] = start;
    for (size_t i = 0; i < COUNT(steps); i++) {
        note("step %zu", i);
        meet(side);
        if (side->requester)
            PERFORM(link, steps[i].opcode, .local = part(link->buffer, 8, 8), .remote = at(link->remote, 8),
                    .compare_or_add = steps[i].compare_or_add, .swap = steps[i].swap);
        meet(side);
        CHECK_EQ(words(link)[1], !side->requester ? steps[i].after : i ? steps[i - 1].after : start);
    }
    expect_blank(link->data, 8);
    expect_blank(link->data + 16, link->buffer->size - 16);
}

SOLO(only_eight_bytes_of_the_buffer_are_used, .needs = ATOMICS,
     .cases = "long-atomic_add long-atomic_swap list-atomic_add split-atomic_swap")
{
    struct link *link = loop_link(side);
    bool is_split = is_case(side, "split");
    struct ibv_sge list[] = {part(link->buffer, 0, is_split ? 3 : 9), part(link->buffer, is_split ? 3 : 64, 61)};
    words(link)[KIB / 8] = 41;
    POST(link, case_opcode(side), .id = 1, .list = list, .count = is_case(side, "long") ? 1 : 2,
         .remote = at(link->remote, KIB), .compare_or_add = 41, .swap = 82);
    struct ibv_wc wc = expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
    CHECK(words(link)[0] == 41 && words(link)[KIB / 8] == 82);
    expect_blank(link->data + 8, KIB - 8);
    CHECK_EQ(wc.byte_len, 8);
}

SOLO(buffer_of_less_than_eight_bytes_fails, .needs = ATOMICS)
{
    struct link *link = loop_link(side);
    PERFORM_FAILS(IBV_WC_LOC_LEN_ERR, link, IBV_WR_ATOMIC_FETCH_AND_ADD, .local = part(link->buffer, 0, 7),
                  .remote = at(link->remote, 8), .compare_or_add = 1);
    expect_blank(link->data, 16);
}

PAIR(pipelined_adds_run_once_each_and_in_order, .needs = ATOMICS)
{
    enum { ADDS = 60 };
    struct link *link = connect_link(side);
    words(link)[0] = 0;
    meet(side);
    for (int i = 0; side->requester && i < ADDS; i++)
        POST(link, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = i, .local = part(link->buffer, 8 * i, 8), .remote = link->remote,
             .compare_or_add = 1);
    for (int i = 0; side->requester && i < ADDS; i++) {
        expect_completion(link->send_cq, i, IBV_WC_SUCCESS);
        CHECK_EQ(words(link)[i], i);
    }
    meet(side);
    CHECK_EQ(words(link)[0], side->requester ? 0 : ADDS);
}

enum { CONTENDERS = 4, INCREMENTS = 100 };
struct contender {
    struct link *link;
    struct remote counter;
    atomic_int *times_seen;
};

static void *increment(void *argument)
{
    const struct contender *contender = argument;
    struct link *link = contender->link;
    enum ibv_wr_opcode opcode = case_opcode(link->side);
    bool adds = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    uint64_t guess = 0;
    for (int done = 0; done < INCREMENTS;) {
        PERFORM(link, opcode, .local = part(link->buffer, 0, 8), .remote = contender->counter,
                .compare_or_add = adds ? 1 : guess, .swap = guess + 1);
        uint64_t old = words(link)[0];
        bool won = adds || old == guess;
        if (won) {
            CHECK(old < CONTENDERS * INCREMENTS);
            CHECK_EQ(contender->times_seen[old]++, 0);
            done++;
        }
        guess = old + won;
    }
    return NULL;
}

PAIR(contended_from_several_qps, .cases = "atomic_add atomic_swap")
{
    atomic_int times_seen[CONTENDERS * INCREMENTS] = {0};
    struct contender contenders[CONTENDERS];
    pthread_t threads[CONTENDERS];
    struct buffer *counter = new_buffer(side, 8, FULL_ACCESS);
    memset(counter->data, 0, 8);
    struct remote remote = swap_remote(side, remote_of(counter));
    for (int i = 0; i < CONTENDERS; i++)
        contenders[i] = (struct contender){connect_link(side), remote, times_seen};
    for (int i = 0; side->requester && i < CONTENDERS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, increment, &contenders[i]));
    for (int i = 0; side->requester && i < CONTENDERS; i++)
        pthread_join(threads[i], NULL);
    meet(side);
    CHECK_EQ(*(uint64_t *)counter->data, side->requester ? 0 : CONTENDERS * INCREMENTS);
}
