/* Once it is up, a connection needs no new descriptor, file, thread or right. These run on every transport. */
#include "../behaviour/suite.h"

#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define LIMITS "descriptors file_size threads undumpable filter killing_filter"
#define PRIVILEGES "setuid chroot unshare"
enum { NOBODY = 65534, LARGE = 1 << 20 };

static void limit(int resource, rlim_t most) { REQUIRE_EQ(setrlimit(resource, &(struct rlimit){most, most}), 0); }

static void install_filter(uint32_t action)
{
    static const int calls[] = {SYS_socket, SYS_socketpair, SYS_connect, SYS_bind, SYS_memfd_create, SYS_shmget,
                                SYS_openat, SYS_process_vm_readv, SYS_clone, SYS_clone3};
    struct sock_filter steps[COUNT(calls) + 3] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    for (size_t i = 0; i < COUNT(calls); i++)
        steps[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[i], COUNT(calls) - i, 0);
    steps[COUNT(calls) + 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    steps[COUNT(calls) + 2] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action);
    struct sock_fprog filter = {COUNT(steps), steps};
    REQUIRE_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    REQUIRE_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
}

static void confine(struct side *side)
{
    if (is_case(side, "descriptors")) {
        limit(RLIMIT_NOFILE, 64);
        while (dup(side->socket) >= 0)
            continue;
    } else if (is_case(side, "file_size")) {
        limit(RLIMIT_FSIZE, 0);
    } else if (is_case(side, "threads")) {
        limit(RLIMIT_NPROC, 0);
    } else if (is_case(side, "undumpable")) {
        REQUIRE_EQ(prctl(PR_SET_DUMPABLE, 0), 0);
    } else if (is_case(side, "filter")) {
        install_filter(SECCOMP_RET_ERRNO | EPERM);
    } else if (is_case(side, "killing_filter")) {
        install_filter(SECCOMP_RET_KILL_PROCESS);
    } else if (is_case(side, "setuid")) {
        REQUIRE_EQ(setuid(NOBODY - side->requester), 0);
    } else if (is_case(side, "chroot")) {
        REQUIRE(chroot(".cache") == 0 && chdir("/") == 0);
    } else if (unshare(CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWPID) != 0) {
        skip("this root may not make namespaces");
    }
}

/* Every kind of request, small and large, from each side in turn. */
static void exercise(struct link *link)
{
    struct side *side = link->side;
    const size_t sizes[] = {8, LARGE};
    for (int round = 0; round < 4; round++) {
        bool leads = side->requester == round % 2, reads = side->type == IBV_QPT_RC;
        size_t size = sizes[round / 2];
        struct ibv_sge first = part(link->buffer, 0, size), second = part(link->buffer, LARGE, size);
        blank(link->data, 2 * LARGE);
        if (leads)
            fill(link->data, size, round);
        else
            RECEIVE(link, round, second);
        meet(side);
        if (leads) {
            PERFORM(link, IBV_WR_RDMA_WRITE, .local = first, .remote = link->remote);
            if (reads)
                PERFORM(link, IBV_WR_RDMA_READ, .local = second, .remote = link->remote);
            PERFORM(link, IBV_WR_SEND, .local = reads ? second : first);
        } else {
            expect_receive(link, round, size);
            expect_pattern(link->data, size, round);
            expect_pattern(link->data + LARGE, size, round);
        }
        meet(side);
    }
}

static void connect_and_confine(struct side *side)
{
    side->options.buffer_size = 2 * LARGE;
    struct link *link = connect_link(side);
    confine(side);
    exercise(link);
}

/* One side is confined before the other has so much as left RESET. */
static void confine_in_turn(struct side *side)
{
    side->options.buffer_size = 2 * LARGE;
    struct link *link = introduce_link(side);
    for (int turn = 0; turn < 2; turn++) {
        if (side->requester == turn) {
            advance(link, IBV_QPS_RTR);
            confine(side);
            advance(link, IBV_QPS_RTS);
        }
        meet(side);
    }
    exercise(link);
}

PROCESS_PAIR(limits_after_connecting, .cases = LIMITS) { connect_and_confine(side); }
PROCESS_PAIR(limits_before_the_peer_connects, .types = RC | UC, .needs = MANUAL_STATES, .cases = LIMITS) { confine_in_turn(side); }
PROCESS_PAIR(privileges_after_connecting, .cases = PRIVILEGES) { connect_and_confine(side); }
PROCESS_PAIR(privileges_before_the_peer_connects, .needs = MANUAL_STATES, .cases = PRIVILEGES) { confine_in_turn(side); }

PROCESS_PAIR(privileges_before_the_first_datagram, .types = UD)
{
    struct link *link = connect_link(side);
    REQUIRE_EQ(setuid(NOBODY), 0);
    RECEIVE(link, 1, part(link->buffer, 0, 100));
    meet(side);
    PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 200, 8));
    expect_receive(link, 1, 8);
    meet(side);
}

/* Neither side waits for the other between RTR and its limit, so their calls cross. */
PROCESS_PAIR(limits_while_both_connect, .needs = MANUAL_STATES, .cases = "descriptors filter")
{
    side->options.buffer_size = 2 * LARGE;
    struct link *link = introduce_link(side);
    advance(link, IBV_QPS_RTS);
    confine(side);
    exercise(link);
}

PROCESS_PAIR(limits_before_connecting, .cases = "file_size undumpable")
{
    side->options.buffer_size = 2 * LARGE;
    confine(side);
    exercise(connect_link(side));
}

static void *connect_and_exercise(void *side)
{
    exercise(connect_link(side));
    return NULL;
}

PROCESS_PAIR(limits_of_a_small_stack)
{
    pthread_attr_t small;
    pthread_t thread;
    side->options.buffer_size = 2 * LARGE;
    CHECK_OK(pthread_attr_init(&small) || pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN));
    CHECK_OK(pthread_create(&thread, &small, connect_and_exercise, side) || pthread_join(thread, NULL));
}
