/* SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef UMMUNOTIFY_FABRIC_H
#define UMMUNOTIFY_FABRIC_H

#ifdef __cplusplus
extern "C" {
#endif

/**
 * Makes libfabric's registration caches use the kernel monitor. Call it before opening a domain.
 *
 * Returns 0 if registrations will be fresh and cached. Otherwise it prints why they will not, and
 * returns a negative errno value. Later calls repeat the result in silence.
 */
int ummunotify_fabric_install(void);

#ifdef __cplusplus
}
#endif

#endif /* UMMUNOTIFY_FABRIC_H */
