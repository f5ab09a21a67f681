/*
 * Every symbol that the preload exports. Each only passes its arguments on to Rust, with what Rust
 * has no way to get: its caller's address, a variable argument list, or room on the stack.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "include/ummunotify-fabric.h"

#define HIDDEN __attribute__((visibility("hidden")))
#define LIST(...) __VA_ARGS__
#define CALLER __builtin_return_address(0)

/* Defines `name`, which calls `body` with its arguments and then with `more`. */
#define FORWARD(result, name, parameters, arguments, body, more) \
	result name(LIST parameters)                             \
	{                                                        \
		return ummunotify_rs_##body(LIST arguments, LIST more); \
	}

#define INTERPOSE(result, name, parameters, arguments)                           \
	HIDDEN result ummunotify_rs_##name(LIST parameters, const void *caller); \
	FORWARD(result, name, parameters, arguments, name, (CALLER))

/* An argument that we only pass on. Passing on a few too many does no harm. */
typedef uintptr_t word;
typedef char *const *strings;

/* What our caller would have called without us, as a pointer to `type`. */
HIDDEN void *ummunotify_rs_real(const char *name, size_t index, const void *caller);
#define REAL(type, name) ((type *)ummunotify_rs_real(#name, __COUNTER__, CALLER))

HIDDEN void ummunotify_rs_start(void);
HIDDEN void ummunotify_rs_finish(void);

__attribute__((constructor)) static void start(void)
{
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

/* The switches */

INTERPOSE(char *, getenv, (const char *name), (name))

/* libfabric */

HIDDEN int ummunotify_rs_fabric_install(const void *caller);
int ummunotify_fabric_install(void)
{
	return ummunotify_rs_fabric_install(CALLER);
}

INTERPOSE(int, fi_param_get, (void *provider, const char *name, void *value), (provider, name, value))
INTERPOSE(int, fi_fabric, (void *attr, void *out, void *context), (attr, out, context))
INTERPOSE(int, fi_open,
	  (uint32_t version, const char *name, void *attr, size_t size, uint64_t flags, void *out,
	   void *context),
	  (version, name, attr, size, flags, out, context))

/* UCX */

INTERPOSE(int8_t, ucs_config_parser_fill_opts, (word a, word b, word c, word d, word e),
	  (a, b, c, d, e))
INTERPOSE(int8_t, ucs_rcache_create, (const void *params, const char *name, void *stats, void *out),
	  (params, name, stats, out))
INTERPOSE(void, ucs_rcache_destroy, (void *rcache), (rcache))
INTERPOSE(int8_t, ucs_rcache_get,
	  (void *rcache, void *start, size_t size, word a, word b, word c, word d),
	  (rcache, start, size, a, b, c, d))
INTERPOSE(void *, ucs_pgtable_lookup, (const void *table, size_t address), (table, address))

/* Open MPI */

INTERPOSE(void *, mca_rcache_base_module_create, (const char *name, void *data, void *resources),
	  (name, data, resources))
INTERPOSE(int, opal_interval_tree_traverse,
	  (word tree, word low, word high, bool is_partial, word action, word context),
	  (tree, low, high, is_partial, action, context))

/* libibverbs */

INTERPOSE(void *, ibv_reg_mr, (void *pd, void *start, size_t size, unsigned int access),
	  (pd, start, size, access))
INTERPOSE(void *, ibv_reg_mr_iova,
	  (void *pd, void *start, size_t size, uint64_t iova, unsigned int access),
	  (pd, start, size, iova, access))
INTERPOSE(void *, ibv_reg_mr_iova2,
	  (void *pd, void *start, size_t size, uint64_t iova, unsigned int access),
	  (pd, start, size, iova, access))
INTERPOSE(void *, ibv_reg_mr_ex, (void *pd, void *attr), (pd, attr))
INTERPOSE(int, ibv_rereg_mr,
	  (void *mr, int flags, void *pd, void *start, size_t size, unsigned int access),
	  (mr, flags, pd, start, size, access))
INTERPOSE(int, ibv_dereg_mr, (void *mr), (mr))
INTERPOSE(void *, ibv_qp_to_qp_ex, (void *queue), (queue))
INTERPOSE(int, ibv_dealloc_pd, (void *pd), (pd))
INTERPOSE(int, ibv_close_device, (void *context), (context))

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

/* Starting programs */

HIDDEN int ummunotify_rs_execv(const char *path, strings argv, bool searches);
HIDDEN int ummunotify_rs_execve(const char *path, strings argv, strings envp, bool searches);
FORWARD(int, execv, (const char *path, strings argv), (path, argv), execv, (false))
FORWARD(int, execvp, (const char *path, strings argv), (path, argv), execv, (true))
FORWARD(int, execve, (const char *path, strings argv, strings envp), (path, argv, envp), execve, (false))
FORWARD(int, execvpe, (const char *path, strings argv, strings envp), (path, argv, envp), execve, (true))

HIDDEN int ummunotify_rs_fexecve(int fd, strings argv, strings envp);
HIDDEN int ummunotify_rs_execveat(int fd, const char *path, strings argv, strings envp, int flags);
FORWARD(int, fexecve, (int fd, strings argv, strings envp), (fd, argv), fexecve, (envp))
FORWARD(int, execveat, (int fd, const char *path, strings argv, strings envp, int flags),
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

#define SPAWN word pid, const char *path, word actions, word attributes, strings argv, strings envp
HIDDEN int ummunotify_rs_posix_spawn(SPAWN, bool searches);
FORWARD(int, posix_spawn, (SPAWN), (pid, path, actions, attributes, argv, envp), posix_spawn, (false))
FORWARD(int, posix_spawnp, (SPAWN), (pid, path, actions, attributes, argv, envp), posix_spawn, (true))

/* These two can be cancelled, which must not unwind through Rust. */
HIDDEN char *ummunotify_rs_shell_command(const char *command);

#define THROUGH_A_SHELL(result, name, parameters, arguments)                \
	result name(LIST parameters)                                        \
	{                                                                   \
		result (*real)(LIST parameters) = dlsym(RTLD_NEXT, #name);  \
		char *launched = ummunotify_rs_shell_command(command);      \
									    \
		command = launched ? launched : command;                    \
		result outcome = real(LIST arguments);                      \
		free(launched);                                             \
		return outcome;                                             \
	}
THROUGH_A_SHELL(int, system, (const char *command), (command))
THROUGH_A_SHELL(void *, popen, (const char *command, const char *mode), (command, mode))

HIDDEN void ummunotify_with_room(size_t words, void (*call)(word *, void *), void *work)
{
	word room[words];

	call(memset(room, 0, sizeof(room)), work);
}

/* MPI's own way of starting them. Its Fortran bindings call either name. */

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

/* MPI's windows. No call here takes more than six words. */

typedef int window_function(word, word, word, word, word, word);
HIDDEN void ummunotify_rs_window_has(uint32_t window, word start, word size);
HIDDEN void ummunotify_rs_window_loses(uint32_t window, word start);
HIDDEN void ummunotify_rs_window_ends(uint32_t window);
HIDDEN void ummunotify_rs_window_opens(uint32_t window);

#define MPI_ERR_OTHER 15
#define WINDOW_CALL(name, before, after)                                    \
	int name(word a, word b, word c, word d, word e, word f)            \
	{                                                                   \
		window_function *real = REAL(window_function, name);        \
									    \
		before;                                                     \
		int status = real ? real(a, b, c, d, e, f) : MPI_ERR_OTHER; \
		if (status == 0) {                                          \
			after;                                              \
		}                                                           \
		return status;                                              \
	}
#define WINDOW(name, before, after) \
	WINDOW_CALL(MPI_Win_##name, before, after) WINDOW_CALL(PMPI_Win_##name, before, after)

WINDOW(create, , ummunotify_rs_window_has(*(uint32_t *)f, a, b))
WINDOW(create_c, , ummunotify_rs_window_has(*(uint32_t *)f, a, b))
WINDOW(allocate, , ummunotify_rs_window_has(*(uint32_t *)f, a ? *(word *)e : 0, a))
WINDOW(allocate_c, , ummunotify_rs_window_has(*(uint32_t *)f, a ? *(word *)e : 0, a))
WINDOW(attach, , ummunotify_rs_window_has(a, b, c))
WINDOW(detach, ummunotify_rs_window_loses(a, b), )
WINDOW(free, if (a) ummunotify_rs_window_ends(*(uint32_t *)a), )
WINDOW(fence, ummunotify_rs_window_opens(b), )
WINDOW(post, ummunotify_rs_window_opens(c), )

_Static_assert(__COUNTER__ <= 32, "ummunotify_rs_real has no room for more");
