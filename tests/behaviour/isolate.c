/* Runs one test in processes of its own, under a watchdog. The runner itself makes no verbs call. */
#define FIXTURE
#include "runner.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

struct actor {
    const struct test *test;
    struct side side;
};

static void *act(void *argument)
{
    struct actor *actor = argument;
    if (actor->test->shape != ONE_SIDE)
        set_role(actor->side.requester ? "requester, " : "responder, ");
    open_side(&actor->side, actor->test->needs);
    actor->test->body(&actor->side);
    close_side(&actor->side);
    return NULL;
}

static pid_t fork_dependent(void)
{
    pid_t parent = getpid(), child = fork();
    if (child < 0) {
        perror("fork");
        _exit(2);
    }
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
        _exit(2);
    return child;
}

static void become_peer(void)
{
    if (peer_settings.netns) {
        int namespace = open(peer_settings.netns, O_RDONLY);
        if (namespace < 0 || setns(namespace, CLONE_NEWNET) != 0)
            fail("cannot enter %s: %s", peer_settings.netns, strerror(errno));
        close(namespace);
    }
    for (size_t i = 0; i < peer_settings.variables; i++)
        putenv(peer_settings.environment[i]);
    if (peer_settings.device)
        settings.device = peer_settings.device;
    if (peer_settings.gid_index >= 0)
        settings.gid_index = peer_settings.gid_index;
}

static void act_in_two_processes(struct actor *requester, struct actor *responder)
{
    pid_t peer = requester->side.peer_pid = fork_dependent();
    close(peer ? responder->side.socket : requester->side.socket);
    if (peer == 0) {
        become_peer();
        act(responder);
        return;
    }
    act(requester);
    int status = 0;
    REQUIRE(requester->side.peer_killed || waitpid(peer, &status, 0) == peer);
    if (status != 0)
        fail("the responder ended with wait status %#x", status);
}

static void act_all(const struct run *run)
{
    struct actor requester = {run->test, {.type = run->type, .case_name = run->case_name, .socket = -1}};
    struct actor responder = requester;
    requester.side.requester = true;
    if (run->test->shape == ONE_SIDE) {
        act(&requester);
        return;
    }
    if (is_remote()) {
        struct actor *actor = is_remote_responder() ? &responder : &requester;
        actor->side.socket = meet_remote();
        act(actor);
        return;
    }
    int sockets[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    requester.side.socket = sockets[0];
    responder.side.socket = sockets[1];
    if (run->two_processes) {
        act_in_two_processes(&requester, &responder);
        return;
    }
    pthread_t thread;
    REQUIRE_EQ(pthread_create(&thread, NULL, act, &responder), 0);
    act(&requester);
    pthread_join(thread, NULL);
}

struct verdict run_isolated(const struct run *run)
{
    struct verdict verdict = {.outcome = FAILED};
    int ends[2];
    if (pipe(ends) != 0) {
        perror("pipe");
        exit(2);
    }
    fflush(stdout);
    pid_t child = fork_dependent();
    if (child == 0) {
        close(ends[0]);
        settings.verdict_fd = ends[1];
        if (run->test->needs & HUGE)
            settings.patience *= 10;
        if (run->test->needs & STOPPED_PEER)
            settings.patience += 10;
        act_all(run);
        exit(0);
    }
    close(ends[1]);

    /* The pipe brings a verdict, or closes when the last process of the test has ended. */
    double limit = settings.patience * (run->test->needs & HUGE ? 30 : 3) + (run->test->needs & STOPPED_PEER ? 10 : 0);
    char line[sizeof verdict.reason] = "";
    bool hung = !readable(ends[0], limit);
    bool spoke = !hung && read(ends[0], line, sizeof line - 1) > 0;
    if (hung || spoke)
        kill(child, SIGKILL);
    int status;
    waitpid(child, &status, 0);
    close(ends[0]);

    if (spoke) {
        verdict.outcome = line[0] == 'S' ? SKIPPED : FAILED;
        snprintf(verdict.reason, sizeof verdict.reason, "%.*s", (int)strcspn(line + 1, "\n"), line + 1);
    } else if (hung) {
        snprintf(verdict.reason, sizeof verdict.reason, "still running after %.0f s", limit);
    } else if (WIFSIGNALED(status)) {
        snprintf(verdict.reason, sizeof verdict.reason, "ended by a signal: %s", strsignal(WTERMSIG(status)));
    } else if (status != 0) {
        snprintf(verdict.reason, sizeof verdict.reason, "exit status %d", WEXITSTATUS(status));
    } else {
        verdict.outcome = PASSED;
    }
    return verdict;
}
