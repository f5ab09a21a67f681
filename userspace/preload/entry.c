/*
 * Every symbol that the preload exports, and why a job needs it. Each only passes its arguments on to Rust,
 * with what Rust has no way to get: its caller's address, or a variable argument list.
 *
 * Programs test for functions by name. So a name that only some releases of a library have is exported
 * under a version that is not the default, which linked callers find and dlsym() does not.
 */
#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "include/ummunotify-fabric.h"

#define HIDDEN __attribute__((visibility("hidden")))
#define LIST(...) __VA_ARGS__
#define CALLER __builtin_return_address(0)

/* Defines `name`, which calls `body` with its arguments and then with `more`. */
#define FORWARD(result, name, parameters, arguments, body, more)        \
	result name(LIST parameters)                                    \
	{                                                               \
		return ummunotify_rs_##body(LIST arguments, LIST more); \
	}

#define INTERPOSE_AS(symbol, result, name, parameters, arguments)                \
	HIDDEN result ummunotify_rs_##name(LIST parameters, const void *caller); \
	FORWARD(result, symbol, parameters, arguments, name, (CALLER))
#define INTERPOSE(result, name, ...) INTERPOSE_AS(name, result, name, __VA_ARGS__)

/* The same, only for callers that were linked against that version. */
#define INTERPOSE_LINKED(version, result, name, ...)            \
	__asm__(".symver linked_" #name ", " #name "@" version); \
	INTERPOSE_AS(linked_##name, result, name, __VA_ARGS__)

/* An argument that we only pass on. Passing on a few too many does no harm. */
typedef uintptr_t word;
typedef char *const *strings;

/* What our caller would have called without us, as a pointer to `type`. */
HIDDEN void *ummunotify_rs_real(const char *name, size_t index, const void *caller);
#define REAL(type, name) ((type *)ummunotify_rs_real(#name, __COUNTER__, CALLER))

/* The same for a function of libc's, with no lock taken. */
HIDDEN void *ummunotify_rs_next(const char *name);

/*
 * A thread shares this while it may hold a lock that a forked child would inherit, such as that of
 * dl_iterate_phdr(). These handlers are registered early, and so run after those of the transports, whose
 * locks such a thread may hold.
 */
#define UNLOCKED PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP
static pthread_rwlock_t forking = UNLOCKED;
static _Atomic bool has_been_shared;
/* Whether this thread holds it, in either way. */
static _Thread_local bool holds_the_lock, is_forking;

HIDDEN bool ummunotify_hold_off_forks(void)
{
	has_been_shared = true;
	return !holds_the_lock && (holds_the_lock = !pthread_rwlock_rdlock(&forking));
}

HIDDEN void ummunotify_allow_forks(void)
{
	holds_the_lock = false;
	pthread_rwlock_unlock(&forking);
}

static void before_fork(void)
{
	if (has_been_shared && !holds_the_lock)
		is_forking = holds_the_lock = !pthread_rwlock_wrlock(&forking);
}

static void in_the_parent(void)
{
	if (has_been_shared && is_forking) {
		is_forking = false;
		ummunotify_allow_forks();
	}
}

static void in_the_child(void)
{
	if (has_been_shared) {
		is_forking = holds_the_lock = false;
		forking = (pthread_rwlock_t)UNLOCKED;
	}
}

HIDDEN const struct link_map *ummunotify_first_object(void)
{
	return _r_debug.r_map;
}

HIDDEN void ummunotify_rs_start(void);
HIDDEN void ummunotify_rs_finish(void);

__attribute__((constructor)) static void start(void)
{
	pthread_atfork(before_fork, in_the_parent, in_the_child);
	ummunotify_rs_start();
}

__attribute__((destructor)) static void finish(void)
{
	ummunotify_rs_finish();
}

/*
 * Nothing may unwind through Rust here, so the process would end anyway. Without these, every program
 * of the job would have to load libgcc_s, and every container would need it.
 */
static void never(void)
{
	abort();
}

#define NEVER(name) HIDDEN void _Unwind_##name(void) __attribute__((alias("never")));
NEVER(Backtrace) NEVER(DeleteException) NEVER(GetDataRelBase) NEVER(GetIP) NEVER(GetIPInfo)
NEVER(GetLanguageSpecificData) NEVER(GetRegionStart) NEVER(GetTextRelBase) NEVER(RaiseException)
NEVER(Resume) NEVER(SetGR) NEVER(SetIP) NEVER(FindEnclosingFunction) NEVER(GetCFA)

/* ThreadSanitizer cannot see Rust's locks, and so would take our calls of memcpy() and free() for races. */
const char *__tsan_default_suppressions(void)
{
	return "called_from_lib:libummunotify-preload.so";
}

/* Every stack asks with this whether its cache is on. */
INTERPOSE(char *, getenv, (const char *name), (name))

/* libfabric. The first is our own, for programs that link us. */

HIDDEN int ummunotify_rs_fabric_install(const void *caller);
int ummunotify_fabric_install(void)
{
	return ummunotify_rs_fabric_install(CALLER);
}

/* It shows that a provider in a library of its own is asking, which our monitor does not reach. */
INTERPOSE(int, fi_param_get, (void *provider, const char *name, void *value), (provider, name, value))
/* It names the provider, for those that do not pin through libibverbs. */
INTERPOSE(int, fi_fabric, (void *attr, void *out, void *context), (attr, out, context))
/* Open MPI would import its own monitor with it, and fail if ours is there. */
INTERPOSE_LINKED("FABRIC_1.5", int, fi_open,
		 (uint32_t version, const char *name, void *attr, size_t size, uint64_t flags, void *out,
		  void *context),
		 (version, name, attr, size, flags, out, context))

/* UCX. src/adapters/ucx/mod.rs says what each is for. */

INTERPOSE(int8_t, ucs_config_parser_fill_opts, (word a, word b, word c, word d, word e),
	  (a, b, c, d, e))
INTERPOSE(int8_t, ucs_rcache_create, (const void *params, const char *name, void *stats, void *out),
	  (params, name, stats, out))
INTERPOSE(void, ucs_rcache_destroy, (void *rcache), (rcache))
INTERPOSE(int8_t, ucs_rcache_get,
	  (void *rcache, void *start, size_t size, word a, word b, word c, word d),
	  (rcache, start, size, a, b, c, d))
INTERPOSE(void *, ucs_pgtable_lookup, (const void *table, size_t address), (table, address))

/* Open MPI. It creates each cache with the first, and its lookups would walk a whole tree with the second. */

INTERPOSE(void *, mca_rcache_base_module_create, (const char *name, void *data, void *resources),
	  (name, data, resources))
INTERPOSE(int, opal_interval_tree_traverse,
	  (word tree, word low, word high, bool is_partial, word action, word context),
	  (tree, low, high, is_partial, action, context))

/*
 * libibverbs. These show whose a pin is, and let our cache serve it. The header's ibv_reg_mr() becomes
 * either, and every release that a supported distribution has had since 2020 has both.
 */
INTERPOSE(void *, ibv_reg_mr, (void *pd, void *start, size_t size, unsigned int access),
	  (pd, start, size, access))
INTERPOSE(void *, ibv_reg_mr_iova2,
	  (void *pd, void *start, size_t size, uint64_t iova, unsigned int access),
	  (pd, start, size, iova, access))
/* libibverbs would crash on a registration of our cache's, or refuse to go on while that has any. */
INTERPOSE(int, ibv_rereg_mr,
	  (void *mr, int flags, void *pd, void *start, size_t size, unsigned int access),
	  (mr, flags, pd, start, size, access))
INTERPOSE(int, ibv_dereg_mr, (void *mr), (mr))
INTERPOSE(int, ibv_dealloc_pd, (void *pd), (pd))
INTERPOSE(int, ibv_close_device, (void *context), (context))
/* It is the only way to ibv_wr_set_sge(), whose posts we check. */
INTERPOSE_LINKED("IBVERBS_1.6", void *, ibv_qp_to_qp_ex, (void *queue), (queue))

/*
 * Every driver pins and releases through these, however the program has reached it. They are private, so
 * no program tests for them, and their version changes with each release.
 */
#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, \
	word k, word l, word m, word n
typedef int private_function(WORDS);
enum driver_call { REGISTER, REGISTER_EX, REGISTER_DMABUF, REREGISTER, DEREGISTER };
HIDDEN void ummunotify_rs_driver_called(enum driver_call call, const word arguments[7], const void *caller);

#define DRIVER_CALL(name, call)                                                                      \
	int name(WORDS)                                                                              \
	{                                                                                            \
		int status = REAL(private_function, name)(a, b, c, d, e, f, g, h, i, j, k, l, m, n); \
												     \
		if (status == 0)                                                                     \
			ummunotify_rs_driver_called(call, (word[]){ a, b, c, d, e, f, g }, CALLER);  \
		return status;                                                                       \
	}
DRIVER_CALL(ibv_cmd_reg_mr, REGISTER)
DRIVER_CALL(ibv_cmd_reg_mr_ex, REGISTER_EX)
DRIVER_CALL(ibv_cmd_reg_dmabuf_mr, REGISTER_DMABUF)
DRIVER_CALL(ibv_cmd_rereg_mr, REREGISTER)
DRIVER_CALL(ibv_cmd_dereg_mr, DEREGISTER)

/* Starting programs. A wrapper may have emptied the environment, and libc calls none of these through another. */

HIDDEN int ummunotify_rs_execv(const char *path, strings argv, bool searches);
HIDDEN int ummunotify_rs_execve(const char *path, strings argv, strings envp, bool searches);
FORWARD(int, execv, (const char *path, strings argv), (path, argv), execv, (false))
FORWARD(int, execvp, (const char *path, strings argv), (path, argv), execv, (true))
FORWARD(int, execve, (const char *path, strings argv, strings envp), (path, argv, envp), execve, (false))
FORWARD(int, execvpe, (const char *path, strings argv, strings envp), (path, argv, envp), execve, (true))

HIDDEN int ummunotify_rs_fexecve(int fd, strings argv, strings envp);
HIDDEN int ummunotify_rs_execveat(int fd, const char *path, strings argv, strings envp, int flags);
FORWARD(int, fexecve, (int fd, strings argv, strings envp), (fd, argv), fexecve, (envp))
__asm__(".symver linked_execveat, execveat@GLIBC_2.34");
FORWARD(int, linked_execveat, (int fd, const char *path, strings argv, strings envp, int flags),
	(fd, path, argv, envp), execveat, (flags))

/* Defines `name`, whose `call` has the arguments in `argv`, and what follows them in `list`. */
#define EXEC_LIST(name, call)                                                  \
	int name(const char *path, const char *first, ...)                     \
	{                                                                      \
		size_t count = 1;                                              \
		va_list list;                                                  \
									       \
		va_start(list, first);                                         \
		for (const char *next = first; next; count++)                  \
			next = va_arg(list, const char *);                     \
		va_end(list);                                                  \
									       \
		char *argv[count];                                             \
									       \
		va_start(list, first);                                         \
		for (size_t at = 0; at < count; at++)                          \
			argv[at] = at ? va_arg(list, char *) : (char *)first;  \
		int result = call;                                             \
		va_end(list);                                                  \
		return result;                                                 \
	}
EXEC_LIST(execl, ummunotify_rs_execv(path, argv, false))
EXEC_LIST(execlp, ummunotify_rs_execv(path, argv, true))
EXEC_LIST(execle, ummunotify_rs_execve(path, argv, va_arg(list, strings), false))

/* A caller of the older version, which runs a script that has no #! line, goes straight to libc. */
#ifdef __x86_64__
#define SPAWN_VERSION "GLIBC_2.15"
#else
#define SPAWN_VERSION "GLIBC_2.17"
#endif
__asm__(".symver linked_posix_spawn, posix_spawn@@" SPAWN_VERSION);
__asm__(".symver linked_posix_spawnp, posix_spawnp@@" SPAWN_VERSION);
#define SPAWN word pid, const char *path, word actions, word attributes, strings argv, strings envp
HIDDEN int ummunotify_rs_posix_spawn(SPAWN, bool searches);
FORWARD(int, linked_posix_spawn, (SPAWN), (pid, path, actions, attributes, argv, envp), posix_spawn, (false))
FORWARD(int, linked_posix_spawnp, (SPAWN), (pid, path, actions, attributes, argv, envp), posix_spawn, (true))

/* These two can be cancelled, which must not unwind through Rust. */
HIDDEN char *ummunotify_rs_shell_command(const char *command);

#define THROUGH_A_SHELL(result, name, parameters, arguments)                 \
	result name(LIST parameters)                                         \
	{                                                                    \
		result (*real)(LIST parameters) = ummunotify_rs_next(#name); \
		char *launched = ummunotify_rs_shell_command(command);       \
									     \
		command = launched ? launched : command;                     \
		result outcome = real(LIST arguments);                       \
		free(launched);                                              \
		return outcome;                                              \
	}
THROUGH_A_SHELL(int, system, (const char *command), (command))
THROUGH_A_SHELL(void *, popen, (const char *command, const char *mode), (command, mode))

/* A process needs one of these to get another root, in which the loader may not find us. */
HIDDEN void ummunotify_rs_files_have_changed(void);

#define CHANGES_FILES(name)                                                            \
	int ours_##name(word a, word b, word c, word d, word e) __asm__(#name);        \
	int ours_##name(word a, word b, word c, word d, word e)                        \
	{                                                                              \
		int (*real)(word, word, word, word, word) = ummunotify_rs_next(#name); \
		int status = real(a, b, c, d, e);                                      \
										       \
		if (status == 0)                                                       \
			ummunotify_rs_files_have_changed();                            \
		return status;                                                         \
	}
CHANGES_FILES(chroot)
CHANGES_FILES(mount)
CHANGES_FILES(setns)

/* mpirun starts MPI's workers, and not this process. The Fortran bindings call the second name. */

#define ONE const char *command, strings argv, int count, word info, int root, word comm, word out, word errors
#define MANY int count, strings commands, word argvs, word counts, word infos, int root, word comm, \
	word out, word errors
HIDDEN int ummunotify_rs_spawn(ONE, const char *name, const void *caller);
HIDDEN int ummunotify_rs_spawn_multiple(MANY, const char *name, const void *caller);

#define MPI_SPAWN(prefix)                                                                          \
	FORWARD(int, prefix##_Comm_spawn, (ONE), (command, argv, count, info, root, comm, out, errors), \
		spawn, (#prefix "_Comm_spawn", CALLER))                                            \
	FORWARD(int, prefix##_Comm_spawn_multiple, (MANY),                                         \
		(count, commands, argvs, counts, infos, root, comm, out, errors), spawn_multiple,  \
		(#prefix "_Comm_spawn_multiple", CALLER))
MPI_SPAWN(MPI)
MPI_SPAWN(PMPI)

_Static_assert(__COUNTER__ <= 8, "ummunotify_rs_real has no room for more");
