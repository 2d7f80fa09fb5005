/* A host whose signal handlers interrupt verbs, and call verbs themselves. */
#include "connection.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/time.h>

static struct connection connection;
static atomic_int calls;

static void handle(int signal, void (*handler)(int))
{
	CHECK(sigaction(signal, &(struct sigaction){ .sa_handler = handler }, NULL) == 0);
}

/* Once, so that a slow handler cannot keep the thread to itself. */
static void interrupt_soon(void)
{
	CHECK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, 300 } }, NULL) == 0);
}

/* What the interrupted code makes must not hold up the destruction of the connection. */
static struct ibv_pd *other_pd;

static void use_the_device(void)
{
	static char bytes[64];
	struct ibv_mr *mr = ibv_reg_mr(other_pd, bytes, sizeof bytes, ALL_ACCESS);
	CHECK(mr && ibv_dereg_mr(mr) == 0);
}

static void use_and_at_last_tear_down(int signal)
{
	(void)signal;
	use_the_device();
	if (++calls < 200)
		return interrupt_soon();
	CHECK(rdma_disconnect(connection.id) == 0);
	expect_event(connection.events, RDMA_CM_EVENT_DISCONNECTED);
	destroy_connection(&connection);
	exit(0);
}

static void tear_down_amid(void (*verbs)(void))
{
	connection = connect_to_child();
	if (connection.child) {
		expect_event(connection.events, RDMA_CM_EVENT_DISCONNECTED);
		rdma_disconnect(connection.id);
		return outlive_peer(&connection);
	}
	CHECK(other_pd = ibv_alloc_pd(connection.end.context));
	handle(SIGALRM, use_and_at_last_tear_down);
	for (interrupt_soon();;)
		verbs();
}

static void poll_in_vain(void)
{
	CHECK(ibv_poll_cq(connection.end.recv_cq, 1, &(struct ibv_wc){ 0 }) == 0);
}

static void carry_and_create(void)
{
	write_and_read_back(&connection, 100);
	use_the_device();
	struct ibv_cq *cq = ibv_create_cq(connection.end.context, 1, NULL, NULL, 0);
	CHECK(cq && ibv_req_notify_cq(cq, 0) == 0 && ibv_destroy_cq(cq) == 0);
}

static void a_handler_tears_down_amid_polls(void)
{
	tear_down_amid(poll_in_vain);
}

static void a_handler_tears_down_amid_other_verbs(void)
{
	tear_down_amid(carry_and_create);
}

static void connect_to_idle_parent(void)
{
	connection = connect_to_child();
	if (connection.child) {
		outlive_peer(&connection);
		exit(0);
	}
}

static sigjmp_buf restart;

static void jump_back(int signal)
{
	siglongjmp(restart, signal);
}

static void end_thread(int signal)
{
	(void)signal;
	pthread_exit(&calls);
}

static void *poll_for_ever(void *unused)
{
	for (calls = 1;;)
		poll_in_vain();
	return unused;
}

static void a_handler_may_jump_or_end_its_thread(void)
{
	connect_to_idle_parent();
	handle(SIGALRM, jump_back);
	sigsetjmp(restart, true);
	if (++calls < 200)
		for (interrupt_soon();;)
			poll_in_vain();
	handle(SIGUSR1, end_thread);
	for (int round = 0; round < 20; round++) {
		pthread_t thread;
		void *result;
		calls = 0;
		CHECK(pthread_create(&thread, NULL, poll_for_ever, NULL) == 0);
		while (!calls)
			usleep(100);
		CHECK(pthread_kill(thread, SIGUSR1) == 0 && pthread_join(thread, &result) == 0 && result == &calls);
	}
	write_and_read_back(&connection, 100);
}

static void query_until_refused(int signal)
{
	(void)signal;
	int error = ibv_query_qp(connection.end.qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 });
	CHECK(error == 0 || error == EDEADLK);
	if (error)
		calls++;
	else
		interrupt_soon();
}

static void a_handler_installed_behind_our_back_is_refused_and_not_hung(void)
{
	connect_to_idle_parent();
	sighandler_t (*libcs_signal)(int, sighandler_t) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "signal");
	libcs_signal(SIGALRM, query_until_refused);
	for (interrupt_soon(); !calls;)
		poll_in_vain();
	write_and_read_back(&connection, 100);
}

/* A parent domain's allocator is called within a verb, so what it raises is sure to land there. */
static void *raise_within(struct ibv_pd *pd, void *raise_signals, size_t size, size_t alignment, uint64_t type)
{
	(void)pd, (void)size, (void)alignment, (void)type;
	((void (*)(void))raise_signals)();
	CHECK(calls == 0);
	return IBV_ALLOCATOR_USE_DEFAULT;
}

static void free_nothing(struct ibv_pd *pd, void *context, void *block, uint64_t type)
{
	(void)pd, (void)context, (void)block, (void)type;
}

static void within_a_verb(void (*raise_signals)(void))
{
	struct ibv_context *context = open_first_device();
	struct ibv_parent_domain_init_attr wanted = {
		.pd = ibv_alloc_pd(context),
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
		.alloc = raise_within,
		.free = free_nothing,
		.pd_context = raise_signals,
	};
	struct ibv_pd *domain = ibv_alloc_parent_domain(context, &wanted);
	CHECK(domain && ibv_create_srq(domain, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }));
}

static bool is_blocked(int signal)
{
	sigset_t mask;
	CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
	return sigismember(&mask, signal);
}

enum { QUEUED = 20 };
static char other_stack[64 << 10];

static void take_in_order(int signal, siginfo_t *info, void *context)
{
	CHECK(info->si_signo == signal && info->si_code == SI_QUEUE && info->si_pid == getpid());
	CHECK(info->si_value.sival_int == calls++);
	CHECK((size_t)((char *)&info - other_stack) < sizeof other_stack);
	CHECK(is_blocked(signal) && is_blocked(SIGHUP) && is_blocked(SIGWINCH) && !is_blocked(SIGUSR1));
	sigset_t *interrupted = &((ucontext_t *)context)->uc_sigmask;
	CHECK(sigismember(interrupted, SIGWINCH) && !sigismember(interrupted, signal));
}

static void queue_many(void)
{
	for (int value = 0; value < QUEUED; value++)
		CHECK(pthread_sigqueue(pthread_self(), SIGRTMIN, (union sigval){ .sival_int = value }) == 0);
}

static void deferred_signals_keep_their_order_information_mask_and_stack(void)
{
	struct sigaction action = { .sa_sigaction = take_in_order, .sa_flags = SA_SIGINFO | SA_ONSTACK };
	sigset_t window;
	sigaddset(&action.sa_mask, SIGHUP);
	sigemptyset(&window);
	sigaddset(&window, SIGWINCH);
	CHECK(sigaction(SIGRTMIN, &action, NULL) == 0 && sigprocmask(SIG_BLOCK, &window, NULL) == 0);
	CHECK(sigaltstack(&(stack_t){ other_stack, 0, sizeof other_stack }, NULL) == 0);
	handle(SIGWINCH, jump_back);
	handle(SIGUSR1, jump_back);
	within_a_verb(queue_many);
	CHECK(calls == QUEUED && !is_blocked(SIGRTMIN) && !is_blocked(SIGUSR1) && is_blocked(SIGWINCH));
}

static void count_unblocked(int signal)
{
	CHECK(!is_blocked(signal));
	calls++;
}

static void raise_two_at_once(void)
{
	sigset_t both;
	sigemptyset(&both);
	sigaddset(&both, SIGUSR1);
	sigaddset(&both, SIGUSR2);
	CHECK(sigprocmask(SIG_BLOCK, &both, NULL) == 0 && raise(SIGUSR1) == 0 && raise(SIGUSR2) == 0);
	CHECK(sigprocmask(SIG_UNBLOCK, &both, NULL) == 0);
}

static void deferred_one_shot_handlers_run_once(void)
{
	CHECK(sysv_signal(SIGUSR1, count_unblocked) == SIG_DFL && sysv_signal(SIGUSR2, count_unblocked) == SIG_DFL);
	within_a_verb(raise_two_at_once);
	CHECK(calls == 2 && !is_blocked(SIGUSR1) && !is_blocked(SIGUSR2));
	CHECK(signal(SIGUSR1, SIG_IGN) == SIG_DFL && signal(SIGUSR2, SIG_IGN) == SIG_DFL);
}

static void acknowledge(int signal)
{
	(void)signal;
	ibv_ack_cq_events(connection.end.recv_cq, 1);
}

static void handlers_run_while_destruction_waits_for_an_acknowledgement(void)
{
	struct endpoint sender, *receiver = &connection.end;
	make_pair(open_first_device(), &sender, receiver);
	CHECK(ibv_req_notify_cq(receiver->recv_cq, 0) == 0);
	carry(&sender, receiver);
	CHECK(ibv_get_cq_event(receiver->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }) == 0);
	handle(SIGALRM, acknowledge);
	ualarm(100000, 0);
	destroy_endpoint(receiver);
}

static char *guarded;

static void unprotect(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	CHECK(info->si_addr == guarded + 5 && mprotect(guarded, 1, PROT_WRITE) == 0);
	calls++;
}

static void faults_of_the_program_stay_its_own(void)
{
	struct sigaction once = { .sa_sigaction = unprotect, .sa_flags = SA_SIGINFO | SA_RESETHAND }, now;
	CHECK((guarded = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
	make_endpoint(open_first_device());
	CHECK(sigaction(SIGSEGV, &once, &now) == 0 && now.sa_handler == SIG_DFL);
	((volatile char *)guarded)[5] = 1;
	CHECK(calls == 1 && sigaction(SIGSEGV, NULL, &now) == 0 && now.sa_handler == SIG_DFL);
	CHECK(signal(SIGBUS, SIG_IGN) == SIG_DFL && raise(SIGBUS) == 0);
	for (int is_sent = 0, status; is_sent < 2; is_sent++) {
		if (fork() == 0)
			_exit(is_sent ? raise(SIGSEGV) : mprotect(guarded, 1, PROT_NONE) + *(volatile char *)guarded);
		CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
	}
}

static void disconnect_and_leave(int signal)
{
	(void)signal;
	_exit(rdma_disconnect(connection.id) || ibv_dereg_mr(connection.end.mr));
}

/* The handler mostly finds the lock of malloc's arena held by its own thread. */
static void a_handler_disconnects_amid_malloc(void)
{
	for (int round = 0; round < 15; round++) {
		connection = connect_to_child();
		if (connection.child) {
			expect_event(connection.events, RDMA_CM_EVENT_DISCONNECTED);
			rdma_disconnect(connection.id);
			outlive_peer(&connection);
			continue;
		}
		handle(SIGALRM, disconnect_and_leave);
		for (interrupt_soon();;) {
			void *volatile block = malloc(5000);
			free(block);
		}
	}
}

static atomic_int stopped, is_collecting;
static struct ibv_cq *_Atomic handed_over;

static void stop_for_the_collector(int signal)
{
	(void)signal;
	for (stopped++; is_collecting;)
		usleep(20);
	stopped--;
}

static void *make_queues(void *context)
{
	for (;;) {
		if (!handed_over)
			handed_over = ibv_create_cq(context, 256, NULL, NULL, 0);
		void *volatile block = malloc(5000);
		free(block);
	}
	return NULL;
}

static void *destroy_queues(void *unused)
{
	for (;;)
		if (handed_over && ibv_destroy_cq(handed_over) == 0)
			handed_over = NULL;
	return unused;
}

/* No thread may put off its handler while it waits for one that has been stopped. */
static void a_collector_stops_the_world(void)
{
	pthread_t threads[2];
	handle(SIGPWR, stop_for_the_collector);
	CHECK(pthread_create(&threads[0], NULL, make_queues, open_first_device()) == 0);
	CHECK(pthread_create(&threads[1], NULL, destroy_queues, NULL) == 0);
	for (int round = 0; round < 300; round++) {
		is_collecting = true;
		CHECK(pthread_kill(threads[0], SIGPWR) == 0 && pthread_kill(threads[1], SIGPWR) == 0);
		while (stopped < 2)
			usleep(20);
		for (is_collecting = false; stopped;)
			usleep(20);
	}
	_exit(0);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(a_handler_tears_down_amid_polls), CASE(a_handler_tears_down_amid_other_verbs),
			CASE(a_handler_may_jump_or_end_its_thread),
			CASE(a_handler_installed_behind_our_back_is_refused_and_not_hung),
			CASE(deferred_signals_keep_their_order_information_mask_and_stack),
			CASE(deferred_one_shot_handlers_run_once),
			CASE(handlers_run_while_destruction_waits_for_an_acknowledgement),
			CASE(faults_of_the_program_stay_its_own), CASE(a_handler_disconnects_amid_malloc),
			CASE(a_collector_stops_the_world));
}
