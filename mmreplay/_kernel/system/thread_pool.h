/* A pool of helper threads that share one job at a time with its caller. They never touch Python.
 *
 * A job is cut into pieces. The caller works too, and all threads take the next piece from one counter. So a helper
 * that wakes late, or not at all, delays nothing: the caller waits only for the pieces that others have begun.
 * A second caller that finds the pool taken does its job alone. */
#pragma once

#include <signal.h>

#include "cpu.h"
#include "system.h"

/* A thread spins this long before it sleeps. The next job often follows at once, and waking takes about as long. */
#define MM_SPIN_NS 50000

typedef void (*mm_work)(void *job, int64_t piece);

static struct {
    pthread_mutex_t mutex; /* It guards the other members. The counters are also read without it. */
    pthread_cond_t offered, finished;
    /* How many jobs have been offered, how many helpers work on this one, its next free piece, and its size. */
    int64_t offers, working, next_piece, pieces;
    /* Whether a job has the pool, how many helpers exist, and how many more may join the job. */
    int is_taken, started, wanted;
    mm_work work;
    void *job;
    mm_cores cores; /* The cores that the caller may run on. The helpers keep to the same. */
} mm_pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};

/* Reset the pool in a forked child, which has none of the threads. */
static void mm_forget_helpers(void) {
    memset(&mm_pool, 0, sizeof mm_pool);
    pthread_mutex_init(&mm_pool.mutex, NULL);
    pthread_cond_init(&mm_pool.offered, NULL);
    pthread_cond_init(&mm_pool.finished, NULL);
}

/* Work on the current job until no piece is left to take. */
static void mm_take_pieces(void) {
    int64_t piece;
    while ((piece = mm_add(&mm_pool.next_piece, 1)) < mm_pool.pieces) mm_pool.work(mm_pool.job, piece);
}

/* Spin for up to MM_SPIN_NS, while the word equals the value (if `equals` is 1) or differs from it (if 0). */
static void mm_spin_while(int64_t *word, int equals, int64_t value) {
    int64_t until = mm_now_ns() + MM_SPIN_NS;
    while ((mm_load(word) == value) == equals && mm_now_ns() < until) mm_pause();
}

/* The main loop of a helper. */
static void *mm_help(void *unused) {
    mm_cores own; /* The cores that this helper is bound to. */
    memset(&own, 0, sizeof own);
    pthread_mutex_lock(&mm_pool.mutex);
    for (;;) {
        while (mm_pool.wanted == 0) pthread_cond_wait(&mm_pool.offered, &mm_pool.mutex);
        mm_pool.wanted--;
        mm_add(&mm_pool.working, 1);
        int64_t offer = mm_pool.offers;
        pthread_mutex_unlock(&mm_pool.mutex);
        if (memcmp(&own, &mm_pool.cores, sizeof own) != 0) own = mm_pool.cores, mm_set_cores(&own);
        mm_take_pieces();
        pthread_mutex_lock(&mm_pool.mutex);
        if (mm_add(&mm_pool.working, -1) == 1) pthread_cond_signal(&mm_pool.finished);
        pthread_mutex_unlock(&mm_pool.mutex);
        mm_spin_while(&mm_pool.offers, 1, offer);
        pthread_mutex_lock(&mm_pool.mutex);
    }
    return unused;
}

/* Start helpers until there are `count`. They block all signals, which are left to the threads that expect them.
 * If no thread can be started, the caller does more of the work. */
static void mm_start_helpers(int count) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; mm_pool.started < count && pthread_create(&thread, NULL, mm_help, NULL) == 0; mm_pool.started++) {
        mm_name_thread(thread, "mmreplay-copy");
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Offer a job to that many helpers. Return 0 if another job has the pool. */
static int mm_offer(mm_work work, void *job, int64_t pieces, int helpers) {
    pthread_mutex_lock(&mm_pool.mutex);
    int is_free = !mm_pool.is_taken;
    if (is_free) {
        if (mm_pool.started < helpers) mm_start_helpers(helpers);
        mm_get_cores(&mm_pool.cores);
        mm_pool.work = work, mm_pool.job = job, mm_pool.pieces = pieces, mm_pool.next_piece = 0;
        mm_pool.is_taken = 1, mm_pool.wanted = helpers;
        mm_add(&mm_pool.offers, 1);
    }
    pthread_mutex_unlock(&mm_pool.mutex);
    for (int i = 0; is_free && i < helpers; i++) pthread_cond_signal(&mm_pool.offered);
    return is_free;
}

/* Call `work(job, piece)` for each piece, on up to that many threads. Return when all are done. */
static void mm_share(mm_work work, void *job, int64_t pieces, int threads) {
    if (threads > pieces) threads = (int)pieces;
    if (threads < 2 || !mm_offer(work, job, pieces, threads - 1)) {
        for (int64_t piece = 0; piece < pieces; piece++) work(job, piece);
        return;
    }
    mm_take_pieces();
    mm_spin_while(&mm_pool.working, 0, 0);
    pthread_mutex_lock(&mm_pool.mutex);
    mm_pool.wanted = 0;
    while (mm_pool.working) pthread_cond_wait(&mm_pool.finished, &mm_pool.mutex);
    mm_pool.is_taken = 0;
    pthread_mutex_unlock(&mm_pool.mutex);
}
