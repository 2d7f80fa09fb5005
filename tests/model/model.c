/* The model's rules for keys and states, and its comparison with the device. */
#include "model.h"

#include <stdarg.h>

struct world world;
unsigned long statuses_seen[IBV_WC_GENERAL_ERR];

uint64_t below(uint64_t bound)
{
    uint64_t word = world.random += 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return (word ^ word >> 31) % bound;
}

bool chance(int percent) { return (int)below(100) < percent; }

void trace(const char *format, ...)
{
    if (!getenv("TRACE"))
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

uint8_t *shadow_of(const uint8_t *memory) { return world.shadow + (memory - world.memory); }

void leave_undefined(uint8_t *memory, size_t size)
{
    CHECK(world.undefined_count < (int)COUNT(world.undefined));
    if (memory)
        world.undefined[world.undefined_count++] = (struct span){memory, size};
}

static uint8_t *open_grant(const struct grant *grant, uint32_t key, uint64_t address, uint64_t length, int needed)
{
    bool fits = address >= grant->start && address - grant->start + length <= grant->size;
    bool allows = grant->live && grant->key == key && (grant->access & needed) == needed;
    return fits && allows ? grant->memory + (address - grant->start) : NULL;
}

uint8_t *open_local(const struct host *host, struct ibv_sge sge, int needed)
{
    uint8_t *memory = NULL;
    for (int i = 0; i < REGIONS && !memory; i++)
        memory = open_grant(&host->grants[i], sge.lkey, sge.addr, sge.length, needed);
    return memory;
}

uint8_t *open_remote(const struct qp *responder, struct remote remote, uint32_t length, int needed)
{
    uint8_t *memory = NULL;
    for (int i = 0; i < REGIONS + WINDOWS_EACH && !memory; i++) {
        const struct grant *grant = &responder->host->grants[i];
        if (!grant->bound_through || grant->bound_through == responder->serial)
            memory = open_grant(grant, remote.rkey, remote.address, length, needed);
    }
    return memory;
}

uint32_t length_of(const struct list *list)
{
    uint32_t length = 0;
    for (int i = 0; i < list->count; i++)
        length += list->sges[i].length;
    return length;
}

/* An SGE that the message does not reach is not checked. */
bool opens(const struct host *host, const struct list *list, uint32_t length, int needed)
{
    for (uint32_t i = 0, reached = 0; (int)i < list->count && reached < length; reached += list->sges[i++].length)
        if (!open_local(host, list->sges[i], needed))
            return false;
    return true;
}

struct outcome *expect(struct expected *queue, uint64_t id, enum ibv_wc_status status)
{
    CHECK(queue->count < MOST_EXPECTED);
    queue->outcomes[queue->count] = (struct outcome){{.wr_id = id, .status = status}, status};
    return &queue->outcomes[queue->count++];
}

struct receive take_receive(struct qp *qp)
{
    struct receives *queue = qp->receives;
    struct receive oldest = queue->posted[0];
    memmove(queue->posted, queue->posted + 1, --queue->count * sizeof oldest);
    return oldest;
}

void enter_error(struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    qp->state = IBV_QPS_ERR;
    while (qp->own.count)
        expect(&qp->received, take_receive(qp).id, IBV_WC_WR_FLUSH_ERR);
    world.events[IBV_EVENT_QP_LAST_WQE_REACHED] += qp->receives != &qp->own;
    if (is_iwarp(world.side))
        enter_error(qp->peer);
}

static void compare_completion(struct qp *qp, struct ibv_wc found, const struct outcome *outcome)
{
    const struct ibv_wc *wanted = &outcome->wc;
    /* On iWARP the request may be done, or flushed, before the connection ends. */
    bool is_overtaken = is_terminated(qp->link, wanted->status) &&
                        (found.status == IBV_WC_WR_FLUSH_ERR || (found.status == IBV_WC_SUCCESS && !wanted->byte_len));
    if (found.wr_id != wanted->wr_id || (found.status != wanted->status && found.status != outcome->or_else && !is_overtaken))
        fail("request %lu ended with \"%s\"; the model has %lu with \"%s\"", (unsigned long)found.wr_id,
             ibv_wc_status_str(found.status), (unsigned long)wanted->wr_id, ibv_wc_status_str(wanted->status));
    statuses_seen[wanted->status]++;
    CHECK_EQ(found.qp_num, qp->link->qp->qp_num);
    if (wanted->status != IBV_WC_SUCCESS)
        return;
    CHECK_EQ(found.opcode, wanted->opcode);
    if (wanted->byte_len || wanted->opcode & IBV_WC_RECV)
        CHECK_EQ(found.byte_len, wanted->byte_len);
    CHECK_EQ(found.wc_flags & ~IBV_WC_GRH, wanted->wc_flags);
    if (wanted->wc_flags)
        CHECK_EQ(found.imm_data, wanted->imm_data);
    if (qp->type == IBV_QPT_UD && wanted->opcode == IBV_WC_RECV)
        CHECK_EQ(found.src_qp, qp->peer->link->qp->qp_num);
}

static void compare_queue(struct qp *qp, struct ibv_cq *cq, struct expected *expected)
{
    for (int i = 0; i < expected->count; i++)
        compare_completion(qp, next_completion(cq), &expected->outcomes[i]);
    expected->count = 0;
}

static void compare_events(void)
{
    struct ibv_async_event event;
    while (readable(world.side->context->async_fd, 0)) {
        CHECK_OK(ibv_get_async_event(world.side->context, &event));
        world.events[event.event_type]--;
        ibv_ack_async_event(&event);
    }
    /* Which end reports the end of an iWARP connection, and how, depends on timing. */
    for (size_t type = 0; type < COUNT(world.events); world.events[type++] = 0)
        if (world.events[type] && !(is_iwarp(world.side) && type <= IBV_EVENT_QP_ACCESS_ERR))
            fail("\"%s\" came %+d times too often", ibv_event_type_str(type), -world.events[type]);
}

static void compare_memory(void)
{
    while (world.undefined_count) {
        struct span span = world.undefined[--world.undefined_count];
        memcpy(shadow_of(span.start), span.start, span.size);
    }
    if (memcmp(world.memory, world.shadow, HOSTS * ARENA) != 0)
        for (size_t i = 0; i < HOSTS * ARENA; i++)
            if (world.memory[i] != world.shadow[i])
                fail("byte %zu of host %zu is %#x; the model has %#x", i % ARENA, i / ARENA, world.memory[i], world.shadow[i]);
}

#define FOR_EACH_QP(qp) \
    for (int place = 0; place < PAIRS * HOSTS; place++) \
        for (struct qp *qp = &world.qps[place / HOSTS][place % HOSTS]; qp && qp->link; qp = NULL)

void compare_completions(struct qp *qp)
{
    compare_queue(qp, qp->link->send_cq, &qp->sent);
    compare_queue(qp, qp->link->recv_cq, &qp->received);
}

void compare(void)
{
    FOR_EACH_QP(qp)
        compare_completions(qp);
    FOR_EACH_QP(qp) {
        AWAIT(state_of(qp->link) == qp->state);
        expect_empty(qp->link->send_cq);
        expect_empty(qp->link->recv_cq);
    }
    compare_events();
    compare_memory();
}
