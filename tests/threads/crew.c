/* The threads of a test: crews, whose members make their own objects, and pollers, which are given a CQ. */
#define FIXTURE
#include "threads.h"

#include <sched.h>
#include <sys/socket.h>

/* Gives both sides a new socket to each other. */
static int further_socket(struct side *side)
{
    int ends[2] = {-1, -1};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1, .msg_control = &control,
                             .msg_controllen = sizeof control};
    if (side->requester) {
        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
        memcpy(CMSG_DATA(&control.header), &ends[1], sizeof(int));
        REQUIRE(sendmsg(side->socket, &message, MSG_NOSIGNAL) == 1 && close(ends[1]) == 0);
    } else {
        REQUIRE(recvmsg(side->socket, &message, 0) == 1 && message.msg_controllen > 0);
        memcpy(&ends[0], CMSG_DATA(&control.header), sizeof(int));
    }
    return ends[0];
}

static void *act(void *argument)
{
    struct member *member = argument;
    set_role(member->side.requester ? "a requester's thread, " : "a responder's thread, ");
    member->body(member);
    destroy_owned(&member->side);
    close(member->side.socket);
    return NULL;
}

struct crew *start_crew(struct side *side, int size, void (*body)(struct member *), void *shared)
{
    struct crew *crew = own(side, KIND_HEAP, calloc(1, sizeof *crew + size * sizeof *crew->members));
    int ends[2];
    for (crew->size = 0; crew->size < size; crew->size++) {
        int index = crew->size;
        struct member *member = &crew->members[index];
        *member = (struct member){.side = *side, .index = index, .shared = shared, .body = body};
        member->side.owned = NULL;
        if (side->socket >= 0) {
            member->side.socket = further_socket(side);
        } else {
            REQUIRE(index % 2 || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
            member->side.socket = ends[index % 2];
            member->side.requester = index % 2 == 0;
        }
        REQUIRE_EQ(pthread_create(&member->thread, NULL, act, member), 0);
    }
    return crew;
}

void finish_crew(struct crew *crew)
{
    for (int i = 0; i < crew->size; i++)
        REQUIRE_EQ(pthread_join(crew->members[i].thread, NULL), 0);
}

void rest(unsigned *polls_in_vain)
{
    if (++*polls_in_vain > 200)
        usleep(50);
    else if (*polls_in_vain > 20)
        sched_yield();
}

static void *keep_polling(void *argument)
{
    struct poller *poller = argument;
    set_role("a poller, ");
    for (unsigned in_vain = 0; !poller->must_stop; poller->polls++) {
        if (drive(poller->cq))
            in_vain = 0;
        else
            rest(&in_vain);
    }
    return NULL;
}

void start_pollers(struct side *side, struct poller pollers[POLLERS])
{
    for (struct poller *poller = pollers; poller < pollers + POLLERS; poller++) {
        *poller = (struct poller){.cq = new_cq(side, 256, NULL)};
        REQUIRE_EQ(pthread_create(&poller->thread, NULL, keep_polling, poller), 0);
        AWAIT(poller->polls > 0);
    }
}

void make_busy(struct side *side, struct poller *poller)
{
    side->options.srq = poller->srq;
    poller->flow = start_flow(link_on(side, poller->cq, poller->cq), ENDLESS);
    side->options.srq = NULL;
    await_rounds(poller->flow, 1);
}

void start_busy_pollers(struct side *side, struct poller pollers[POLLERS])
{
    start_pollers(side, pollers);
    for (int i = 0; i < POLLERS; i++)
        make_busy(side, &pollers[i]);
}

void stop_pollers(struct side *side, struct poller pollers[POLLERS])
{
    for (int i = 0; i < POLLERS; i++)
        if (pollers[i].flow)
            await_rounds(pollers[i].flow, EVERY_SIZE);
    for (int i = 0; i < POLLERS; i++)
        if (pollers[i].flow)
            end_flow(pollers[i].flow);
    meet(side);
    for (int i = 0; i < POLLERS; i++) {
        pollers[i].must_stop = true;
        REQUIRE_EQ(pthread_join(pollers[i].thread, NULL), 0);
    }
}
