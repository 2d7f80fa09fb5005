/* One end of an rdma_cm connection, which performs the steps on its command line and prints what it sees.
 *
 *   listen ADDRESS PORT, accept, reject, connect ADDRESS PORT, depth N
 *   send, write      posts SLOTS messages, and prints how many complete before it gets quiet
 *   write-all        the same, but waits for all
 *   count            writes to the peer, and prints how many of its messages arrive before the end
 *   ping N, echo N   the two halves of a dialogue
 *   tell, receive    the two halves of one SEND
 *   burst            a SEND with many WRITEs behind it, which need not succeed
 *   churn ADDRESS PORT N leads|follows, serve N leads|follows   N connections; who leads disconnects
 *   stop, sandbox, disconnect, await-end, destroy, exit, _exit, exec, kill
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), exit(2)))

/* More than the two sockets hold. */
enum { SLOTS = 200, SLOT = 65536, QUIET_MS = 300 };

struct target {
    uint64_t address, key;
};

static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;
static struct ibv_mr *mr;
static struct ibv_cq *sends, *receives;
static struct target ours, theirs;
static char memory[SLOTS + 1][SLOT];
static uint8_t depth = 4;
static char **words;

static const char *next_word(void)
{
    MUST(*words);
    return *words++;
}

static struct sockaddr *next_address(void)
{
    struct addrinfo *found, numeric = {.ai_flags = AI_NUMERICHOST};
    const char *host = next_word();
    MUST(!getaddrinfo(host, next_word(), &numeric, &found));
    return found->ai_addr;
}

static enum rdma_cm_event_type next_event(void)
{
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(channel, &event));
    enum rdma_cm_event_type type = event->event;
    const struct rdma_conn_param *terms = &event->param.conn;
    id = event->id;
    if (event->status)
        printf("%s %d '%.*s'\n", rdma_event_str(type), event->status, terms->private_data_len, (char *)terms->private_data ?: "");
    else if (terms->private_data_len == sizeof theirs)
        memcpy(&theirs, terms->private_data, sizeof theirs);
    rdma_ack_cm_event(event);
    return type;
}

static void post_receive(int slot)
{
    struct ibv_sge sge = {(uintptr_t)memory[slot], SLOT, mr->lkey};
    struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1}, *bad;
    MUST(!ibv_post_recv(id->qp, &request, &bad));
}

static struct rdma_conn_param prepare(void)
{
    if (!mr) {
        struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
        MUST(pd && (mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)));
        MUST((sends = ibv_create_cq(id->verbs, 1024, NULL, NULL, 0)) && (receives = ibv_create_cq(id->verbs, 1024, NULL, NULL, 0)));
        ours = (struct target){(uintptr_t)memory, mr->rkey};
    }
    struct ibv_qp_init_attr attributes = {
        .send_cq = sends, .recv_cq = receives, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap = {SLOTS, SLOTS, 1, 1, 0}};
    MUST(!rdma_create_qp(id, mr->pd, &attributes));
    for (int slot = 0; slot < SLOTS; slot++)
        post_receive(slot);
    return (struct rdma_conn_param){&ours, sizeof ours, .responder_resources = depth, .initiator_depth = depth};
}

static void accept_next(void)
{
    MUST(next_event() == RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_conn_param terms = prepare();
    MUST(!rdma_accept(id, &terms) && next_event() == RDMA_CM_EVENT_ESTABLISHED);
}

static void connect_to(struct sockaddr *address)
{
    MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, address, 2000));
    MUST(next_event() == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_resolve_route(id, 2000));
    MUST(next_event() == RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct rdma_conn_param terms = prepare();
    MUST(!rdma_connect(id, &terms));
    if (next_event() != RDMA_CM_EVENT_ESTABLISHED)
        exit(1);
}

static void part(bool leads)
{
    MUST(!(leads && rdma_disconnect(id)) && next_event() == RDMA_CM_EVENT_DISCONNECTED);
    rdma_destroy_qp(id);
    MUST(!rdma_destroy_id(id));
}

/* From our last slot, to the peer's `slot`. */
static void post(enum ibv_wr_opcode opcode, int slot, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)memory[SLOTS], length, mr->lkey};
    struct ibv_send_wr request = {.sg_list = &sge, .num_sge = 1, .opcode = opcode}, *bad;
    request.wr.rdma.remote_addr = theirs.address + slot * SLOT, request.wr.rdma.rkey = theirs.key;
    MUST(!ibv_post_send(id->qp, &request, &bad));
}

/* Whether a completion comes within about `ms`, or at all if that is negative, and is a success. */
static bool succeeds(struct ibv_cq *cq, long ms)
{
    struct ibv_wc completion;
    for (long naps = 0; ms < 0 || naps < 10 * ms; naps++, usleep(100))
        if (ibv_poll_cq(cq, 1, &completion) == 1)
            return completion.status == IBV_WC_SUCCESS;
    return false;
}

static void flood(enum ibv_wr_opcode opcode, long patience)
{
    int completed = 0;
    memset(memory[SLOTS], 1, SLOT);
    for (int slot = 0; slot < SLOTS; slot++)
        post(opcode, slot, SLOT);
    while (completed < SLOTS && succeeds(sends, completed ? patience : -1))
        completed++;
    printf("completed %d\n", completed);
}

static void count(void)
{
    int arrived = 0;
    /* This draws a reset from a peer that has closed its socket. */
    post(IBV_WR_RDMA_WRITE, 0, 8);
    MUST(next_event() == RDMA_CM_EVENT_DISCONNECTED);
    while (arrived < SLOTS && !memchr(memory[arrived], 0, SLOT))
        arrived++;
    printf("arrived %d\n", arrived);
}

static void converse(bool begins, int rounds)
{
    for (int round = 0; round < rounds; round++) {
        MUST(begins || succeeds(receives, -1));
        post(IBV_WR_SEND, 0, 8);
        MUST(succeeds(sends, -1) && (!begins || succeeds(receives, -1)));
    }
}

/* No descriptor can be had, and no socket be made, bound or asked with ioctl. */
static void enter_sandbox(void)
{
#define REFUSE(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE(socket), REFUSE(bind), REFUSE(connect), REFUSE(openat), REFUSE(ioctl), REFUSE(setsockopt),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    MUST(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter));
}

static void perform(const char *step)
{
#define STEP(name) else if (!strcmp(step, name))
    if (!strcmp(step, "listen")) {
        MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, next_address()) && !rdma_listen(id, 8));
        puts("listening");
    }
    STEP("accept") accept_next();
    STEP("reject") MUST(next_event() == RDMA_CM_EVENT_CONNECT_REQUEST && !rdma_reject(id, "busy", 4));
    STEP("connect") connect_to(next_address()), puts("connected");
    STEP("depth") depth = atoi(next_word());
    STEP("send") flood(IBV_WR_SEND, QUIET_MS);
    STEP("write") flood(IBV_WR_RDMA_WRITE, QUIET_MS);
    STEP("write-all") flood(IBV_WR_RDMA_WRITE, -1);
    STEP("count") count();
    STEP("ping") converse(true, atoi(next_word()));
    STEP("echo") converse(false, atoi(next_word()));
    STEP("tell") post(IBV_WR_SEND, 0, 8), MUST(succeeds(sends, -1));
    STEP("receive") MUST(succeeds(receives, -1));
    STEP("burst") {
        post(IBV_WR_SEND, 0, 8);
        for (int i = 0; i < SLOTS - 1; i++)
            post(IBV_WR_RDMA_WRITE, 0, 8);
        MUST(succeeds(sends, -1));
    }
    STEP("churn") {
        struct sockaddr *address = next_address();
        int rounds = atoi(next_word());
        for (bool leads = !strcmp(next_word(), "leads"); rounds--; part(leads))
            connect_to(address);
    }
    STEP("serve") {
        int rounds = atoi(next_word());
        for (bool leads = !strcmp(next_word(), "leads"); rounds--; part(leads))
            accept_next();
    }
    STEP("stop") raise(SIGSTOP);
    STEP("sandbox") enter_sandbox();
    STEP("disconnect") part(true);
    STEP("await-end") part(false);
    STEP("destroy") rdma_destroy_qp(id), rdma_destroy_id(id);
    STEP("exit") exit(0);
    STEP("_exit") _exit(0);
    STEP("exec") execlp("true", "true", NULL);
    STEP("kill") raise(SIGKILL);
    else MUST(!"a known step");
}

int main(int argc, char **argv)
{
    MUST(argc > 1);
    setvbuf(stdout, NULL, _IOLBF, 0);
    MUST(channel = rdma_create_event_channel());
    for (words = argv + 1; *words;)
        perform(next_word());
}
