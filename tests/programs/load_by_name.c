// load-by-name LIBRARY now|lazy|deep|deep-lazy: finds the device through a library's handle, as a plug-in host would.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int count, char** arguments) {
    if (count != 3 || dlsym(RTLD_DEFAULT, "ibv_get_device_list") != NULL) return 2;
    const int mode =
        (strstr(arguments[2], "lazy") ? RTLD_LAZY : RTLD_NOW) | (strstr(arguments[2], "deep") ? RTLD_DEEPBIND : 0);
    void* const library = dlopen(arguments[1], mode);
    if (library == NULL) return puts(dlerror()), 1;
    void** (*const list_devices)(int*) = dlsym(library, "ibv_get_device_list");
    const char* (*const name_of)(void*) = dlsym(library, "ibv_get_device_name");
    void** (*const open_by_rdma_cm)(int*) = dlsym(library, "rdma_get_devices");
    void* (*const open_channel)(void) = dlsym(library, "rdma_create_event_channel");
    int (*const make_id)(void*, void**, void*, int) = dlsym(library, "rdma_create_id");
    const int port_space_tcp = 0x106;
    int devices = 0;
    void* id = NULL;
    if (open_channel != NULL && (open_by_rdma_cm(&devices) == NULL || devices == 0 ||
                                 make_id(open_channel(), &id, NULL, port_space_tcp) != 0)) {
        return 3;
    }
    Dl_info place;
    void** const list = list_devices(&devices);
    if (devices == 0 || dladdr(name_of, &place) == 0) return 4;
    printf("%s by %s\n", name_of(list[0]), place.dli_fname);
    return 0;
}
