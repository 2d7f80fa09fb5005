/* The supervisor. Variables set its course: BLOWS kills and stops, spread over SECONDS_AT_LEAST, drawn from SEED;
 * PAUSE_US between a connection's rounds at most; and LONG_STOPS stops that outlast every retry. */
#include "soak.h"

#include <arpa/inet.h>
#include <signal.h>
#include <sys/wait.h>

/* Tables keep the size that they have grown to. */
enum { HEAP_SLACK = 128 << 10, MAPPING_SLACK = 4, WARM_UP_BLOWS = 20, LONG_STOP = 10, HANG = 30 /* s */ };

static struct board *board;
static pid_t workers[WORKERS];
static unsigned long kills, stops;

static void start(int rank)
{
    random();
    if ((workers[rank] = fork_child()) == 0)
        work(board, rank);
}

static void expect_no_casualty(void)
{
    int status;
    if (waitpid(-1, &status, WNOHANG) > 0)
        fail("a worker ended by itself, with wait status %#x", status);
}

static void kill_worker(int rank)
{
    int status;
    board->places[rank].life++;
    CHECK(kill(workers[rank], SIGKILL) == 0 && waitpid(workers[rank], &status, 0) == workers[rank]);
    CHECK_EQ(status, SIGKILL);
    board->places[rank].connections = 0;
    board->places[rank].rounds = 0;
}

/* As many of 1 ms as of 100 times that. */
static void sleep_up_to(double seconds) { usleep(1e6 * seconds * random() / RAND_MAX / (1 << random() % 8)); }

static void strike(void)
{
    int rank = random() % WORKERS;
    bool is_stopped = rank == WITNESS || random() % 3 == 0;
    if (is_stopped) {
        CHECK_OK(kill(workers[rank], SIGSTOP));
        sleep_up_to(0.1);
    }
    if (rank == WITNESS || (is_stopped && random() % 4)) {
        CHECK_OK(kill(workers[rank], SIGCONT));
        stops++;
    } else {
        kill_worker(rank);
        start(rank);
        kills++;
    }
}

static void stop_for_long(int rank)
{
    board->disturbance++;
    CHECK_OK(kill(workers[rank], SIGSTOP));
    sleep(LONG_STOP);
    CHECK_OK(kill(workers[rank], SIGCONT));
    board->disturbance++;
}

static void await_progress(void)
{
    for (int rank = 0; rank < WORKERS; rank++) {
        unsigned long rounds = board->places[rank].rounds;
        AWAIT((expect_no_casualty(), board->places[rank].rounds > rounds));
    }
}

/* Half of the blows fall on connections at work, and the others wherever the last has left things. */
static void strike_for(long blows, double seconds)
{
    double began = now();
    for (long blow = 1; blow <= blows; blow++) {
        if (random() % 2)
            await_progress();
        sleep_up_to(0.05);
        for (; now() < began + seconds * blow / blows; usleep(1000 + random() % 50000))
            expect_no_casualty();
        strike();
    }
    await_progress();
}

static struct holdings ask_witness(void)
{
    usleep(20000);
    board->is_asked = true;
    AWAIT((expect_no_casualty(), !board->is_asked));
    return board->held;
}

static struct holdings leave_witness_alone(void)
{
    board->is_resting = true;
    for (int rank = WITNESS + 1; rank < WORKERS; rank++)
        kill_worker(rank);
    AWAIT((expect_no_casualty(), board->places[WITNESS].connections == 0));
    return ask_witness();
}

static void start_others(void)
{
    board->is_resting = false;
    for (int rank = WITNESS + 1; rank < WORKERS; rank++)
        start(rank);
}

/* A socket that never listens keeps other programs off the port, through all of its worker's lives. */
static uint16_t reserve_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int keeper = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_OK(setsockopt(keeper, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK_OK(bind(keeper, (struct sockaddr *)&address, sizeof address));
    CHECK_OK(getsockname(keeper, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    return address.sin_port;
}

static bool has_grown(struct holdings before, struct holdings after)
{
    return after.descriptors > before.descriptors || after.threads > before.threads ||
           after.mappings > before.mappings + MAPPING_SLACK || after.heap > before.heap + HEAP_SLACK;
}

SOLO(kills_and_stops, .needs = ATOMICS)
{
    (void)side;
    settings.patience = HANG; /* so that --patience sets only the watchdog */
    long blows = number_from("BLOWS", 100), long_stops = number_from("LONG_STOPS", 0);
    srandom(number_from("SEED", 1));
    board = shared_memory(sizeof *board);
    board->pause = 1e-6 * number_from("PAUSE_US", 0);
    for (int rank = 0; rank < WORKERS; rank++)
        board->places[rank].port = reserve_port(), atomic_store(&board->places[rank].life, 1);
    start(WITNESS);
    start_others();
    /* Tables keep their largest size. On RoCE a killed peer's connections last a second, so a long course has some 70
     * at once, and its warm-up must reach that too. */
    strike_for(WARM_UP_BLOWS + blows / 4, 0);
    struct holdings before = leave_witness_alone();

    kills = stops = 0;
    start_others();
    for (long part = 0; part <= long_stops; part++) {
        if (part)
            stop_for_long(part % WORKERS);
        strike_for((blows + part) / (long_stops + 1), (double)number_from("SECONDS_AT_LEAST", 0) / (long_stops + 1));
    }
    /* What is kept for a while, in case a peer repeats itself, is no leak. */
    struct holdings after = leave_witness_alone();
    for (double deadline = now() + settings.patience; has_grown(before, after) && now() < deadline; usleep(200000))
        after = ask_witness();
    kill_worker(WITNESS);

    printf("     %lu kills, %lu stops; %lu connections (%lu lost to a long stop), %lu rounds, %lu MiB checked\n", kills,
           stops, board->connections, board->excused, board->rounds, board->bytes / MIB);
    printf("     the survivor has gained %ld descriptors, %ld threads, %ld mappings and %ld bytes of heap\n",
           after.descriptors - before.descriptors, after.threads - before.threads, after.mappings - before.mappings,
           after.heap - before.heap);
    fflush(stdout);
    CHECK(!has_grown(before, after));
}
