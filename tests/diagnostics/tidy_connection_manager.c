// Gives back all that it takes from the connection manager. With an argument, `main` ends before another thread does.
#include "../gallery/pair.h"

#include <pthread.h>
#include <rdma/rdma_cma.h>

static void *use_an_id(void *is_late) {
    if (is_late)
        usleep(200000);
    struct rdma_cm_id *id;
    struct sockaddr_in here = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    MUST(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (struct sockaddr *)&here));
    MUST(!rdma_destroy_id(id));
    puts("done");
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t other;
    if (argc < 2 || !strcmp(argv[1], "both"))
        use_an_id(NULL);
    if (argc < 2)
        return 0;
    MUST(!pthread_create(&other, NULL, use_an_id, "late"));
    pthread_exit(NULL);
}
