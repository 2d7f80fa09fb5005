/* What the programs in this directory share: checks, and one end of a reliable connection. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(claim) ((claim) ? (void)0 : fail(__FILE__, __LINE__, #claim))
/* For the calls that fail with NULL, or with -1, and errno. */
#define CHECK_NULL(call, error) CHECK((errno = 0, (call) == NULL && errno == (error)))
#define CHECK_MINUS_ONE(call, error) CHECK((errno = 0, (call) == -1 && errno == (error)))

enum {
	BUFFER_SIZE = 4 << 20,
	QUEUE_DEPTH = 16,
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
};

struct address {
	union ibv_gid gid;
	uint64_t buffer;
	uint32_t qp_num, rkey;
	uint64_t lid;
};

struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	unsigned char *buffer;
	struct address peer;
};

struct test_case {
	const char *name;
	void (*run)(void);
};

_Noreturn void fail(const char *file, int line, const char *claim);
/* Runs the case that the only argument names. `cases` ends with an empty one. */
int run_case(int argc, char **argv, const struct test_case *cases);
#define CASE(function) { #function, function }
#define RUN_CASE(...) run_case(argc, argv, (struct test_case[]){ __VA_ARGS__, { NULL, NULL } })

struct ibv_context *open_first_device(void);
struct endpoint make_endpoint(struct ibv_context *context);
/* The two halves of that. */
struct endpoint make_all_but_the_qp(struct ibv_context *context);
struct ibv_qp_init_attr qp_wanted_for(const struct endpoint *self);
/* Destroys everything but the context. */
void destroy_endpoint(struct endpoint *self);
struct address address_of(const struct endpoint *self);
void connect_to(struct endpoint *self, struct address peer);
/* Makes two endpoints in this process, connected to each other. */
void make_pair(struct ibv_context *context, struct endpoint *a, struct endpoint *b);

/* Forks; both processes return a socket to the other. `*child` is 0 in the child. */
int fork_peer(pid_t *child);
/* Gives `bytes` to the other end of `socket`, and takes its own in their place. */
void swap(int socket, void *bytes, ssize_t length);
/* Returns when the other end of `socket` has called this too. */
void meet(int socket);
struct endpoint connect_over(int socket, struct ibv_context *context);
void expect_clean_exit(pid_t child);

void post_receive(struct endpoint *self, uint32_t length);
int post(struct endpoint *self, enum ibv_wr_opcode opcode, uint32_t length);
struct ibv_wc next_completion(struct ibv_cq *cq);
void expect_success(struct ibv_cq *cq);
void fill(struct endpoint *self, uint32_t length, unsigned seed);
void expect_filled(const struct endpoint *self, uint32_t length, unsigned seed);
/* Sends patterned data between two endpoints of this process, and checks it. */
void carry(struct endpoint *from, struct endpoint *to);
/* Does so on a pair made for the purpose. */
void expect_working(struct ibv_context *context);

/* The entries of a directory such as /proc/self/fd. */
int count_entries(const char *path);
