/* A library that switches on the memory hooks of UCX or of libfabric, as $HOOKS says, before the program starts. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int ucm_set_event_handler(int events, int priority, void (*handler)(void), void *argument);

static void ignore(void) {}

static int hook_ucx(void) { return ucm_set_event_handler(1 << 17 /* UCM_EVENT_VM_UNMAPPED */, 0, ignore, NULL); }

/* The hooks come with the first domain's registration cache. */
static int hook_libfabric(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	hints->fabric_attr->prov_name = strdup("verbs");
	hints->ep_attr->type = FI_EP_MSG;
	hints->mode = ~0;
	hints->domain_attr->mr_mode = ~3;
	return fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &info) ||
	       fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL);
}

__attribute__((constructor)) static void hook(void)
{
	const char *whose = getenv("HOOKS");
	if (!whose)
		return;
	/* Both overwrite the start of libc's function. */
	const void *function = dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap");
	char before[8];
	memcpy(before, function, sizeof before);
	if ((strcmp(whose, "ucx") == 0 ? hook_ucx() : hook_libfabric()) || memcmp(before, function, sizeof before) == 0) {
		fprintf(stderr, "%s has not hooked libc's munmap\n", whose);
		exit(1);
	}
}
