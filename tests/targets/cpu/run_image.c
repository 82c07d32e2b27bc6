/* Runs a program's image on one thread: run_image CODE SUPPORT WEIGHTS INPUT OUTPUT.
   The test that builds this defines the offsets and sizes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define ROOM (1 << 24)

struct import { const char *name; long offset; };
typedef int64_t (*entry)(int64_t *context, int64_t *sizes, void **buffers);

static char *read_file(const char *path) {
    char *memory = mmap(0, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fread(memory, 1, ROOM, fopen(path, "rb"));
    return memory;
}

static char *load(const char *path, const struct import *imports) {
    char *code = read_file(path);
    for (; imports->name; imports++) *(void **)(code + imports->offset) = dlsym(RTLD_DEFAULT, imports->name);
    mprotect(code, ROOM, PROT_READ | PROT_EXEC);
    return code;
}

int main(int count, char **paths) {
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
    char *code = load(paths[1], (struct import[]){CODE_IMPORTS{0}});
    char *support = load(paths[2], (struct import[]){SUPPORT_IMPORTS{0}});
    int64_t *context = calloc(CONTEXT_WORDS, 8), sizes[16] = {INPUT_SHAPE};
    context[WEIGHTS] = (int64_t)read_file(paths[3]);
    context[THREADS] = 1;
    context[RESERVE] = (int64_t)(support + RESERVE_OFFSET);
    void *buffers[] = {read_file(paths[4]), malloc(OUTPUT_BYTES)};
    if (((entry)(code + PLAN_OFFSET))(context, sizes, buffers)) return 1;
    if (((entry)(code + RUN_OFFSET))(context, sizes, buffers)) return 2;
    fwrite(buffers[1], 1, OUTPUT_BYTES, fopen(paths[5], "wb"));
    return 0;
}
