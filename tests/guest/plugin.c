/* A plugin whose constructor, fork handlers and exit handlers use the device. `plugin_host.c` loads it. */
#include "connection.h"

#include <stdatomic.h>

static struct connection connection;

/* Each kind of last words sends a message, and waits for its echo. */
static void say_goodbye(void)
{
	if (!connection.id || connection.child)
		return;
	usleep(20000);
	post_receive(&connection.end, 8);
	CHECK(post(&connection.end, IBV_WR_SEND, 8) == 0);
	expect_success(connection.end.send_cq);
	expect_success(connection.end.recv_cq);
}

static void say_goodbye_on_exit(int status, void *unused)
{
	(void)status, (void)unused;
	say_goodbye();
}

__attribute__((destructor(101))) static void say_goodbye_last(void)
{
	say_goodbye();
}

void connections_outlast_exit_handlers_and_destructors(void)
{
	enum { GOODBYES = 3 };
	CHECK(atexit(say_goodbye) == 0 && on_exit(say_goodbye_on_exit, NULL) == 0);
	connection = connect_to_child();
	for (int i = 0; connection.child && i < GOODBYES; i++)
		post_receive(&connection.end, 8);
	meet(connection.socket);
	if (!connection.child)
		exit(0);
	for (int i = 0; i < GOODBYES; i++) {
		expect_success(connection.end.recv_cq);
		CHECK(post(&connection.end, IBV_WR_SEND, 8) == 0);
	}
	outlive_peer(&connection);
}

/* Opens descriptors, starts our thread and ends it. */
static void *open_and_close(void *unused)
{
	struct ibv_context *context = open_first_device();
	struct endpoint end = make_endpoint(context);
	destroy_endpoint(&end);
	CHECK(ibv_close_device(context) == 0);
	return unused;
}

static void *bind_and_wait(void *unused)
{
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_port = htons(9), .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;
	CHECK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) == 0);
	CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&at, 2000) == 0 && rdma_destroy_id(id) == 0);
	return unused;
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int rounds;

/* The host registers these before it loads the plugin, so they run within ours. */
void before_fork(void)
{
	pthread_mutex_lock(&mutex);
	bind_and_wait(NULL);
}

void after_fork(void)
{
	bind_and_wait(NULL);
	pthread_mutex_unlock(&mutex);
}

static void *use_under_the_mutex(void *unused)
{
	for (;; rounds++) {
		usleep(200);
		pthread_mutex_lock(&mutex);
		bind_and_wait(NULL);
		pthread_mutex_unlock(&mutex);
	}
	return unused;
}

void fork_handlers_may_lock_and_call_verbs(void)
{
	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, use_under_the_mutex, NULL) == 0);
	for (int forks = 0; forks < 40 || rounds < 40; forks++) {
		pid_t child = fork();
		if (child == 0)
			_exit(open_and_close(NULL) != NULL);
		expect_clean_exit(child);
	}
	pthread_mutex_lock(&mutex);
}

/* The loader's lock is held meanwhile, and the first use of everything comes from another thread. */
__attribute__((constructor, destructor)) static void probe_the_device(void)
{
	void *(*steps[])(void *) = { open_and_close, bind_and_wait };
	for (size_t i = 0; getenv("PROBE") && i < sizeof steps / sizeof *steps; i++) {
		pthread_t thread;
		CHECK(pthread_create(&thread, NULL, steps[i], NULL) == 0 && pthread_join(thread, NULL) == 0);
		steps[i](NULL);
	}
}
