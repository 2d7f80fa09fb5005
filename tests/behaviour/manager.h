/* For tests that call rdma_cm themselves (manager.c). */
#ifndef MANAGER_H
#define MANAGER_H

#include "suite.h"

#include <rdma/rdma_cma.h>

struct rdma_cm_id *new_cm_id(struct side *side); /* on a channel of its own */
/* Returns the id that the event is about. */
struct rdma_cm_id *await_cm_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type);

#endif
