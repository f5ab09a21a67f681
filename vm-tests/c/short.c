/* Soft-RoCE cannot register gigabytes. With this, it pins only the first page of each registration. */
#include <dlfcn.h>
#include <stdint.h>

typedef uintptr_t word;

int ibv_cmd_reg_mr(word pd, word start, word length, word iova, word access, word mr, word a, word b, word c, word d)
{
	typeof(ibv_cmd_reg_mr) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), "ibv_cmd_reg_mr");

	return real(pd, start, length < 4096 ? length : 4096, iova, access, mr, a, b, c, d);
}
