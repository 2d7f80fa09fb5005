/* Two processes joined through the connection manager, which works on every transport. */
#pragma once
#include "endpoint.h"

#include <rdma/rdma_cma.h>

struct connection {
	struct endpoint end;
	struct rdma_event_channel *events;
	struct rdma_cm_id *id;
	/* The other process, or 0 in the child; and a socket to it. */
	pid_t child;
	int socket;
};

/* Forks, and connects the two. */
struct connection connect_to_child(void);
/* The second half of that, after `fork_peer`. The parent listens. */
struct connection join(int socket, pid_t child);
/* Destroys what `join` has made. */
void destroy_connection(struct connection *self);
/* Takes and acknowledges the next event, and returns its id. */
struct rdma_cm_id *expect_event(struct rdma_event_channel *events, enum rdma_cm_event_type type);
/* Writes a pattern to the peer's buffer, and reads it back. */
void write_and_read_back(struct connection *self, uint32_t length);
/* Returns once the peer process has ended. */
void outlive_peer(struct connection *self);
