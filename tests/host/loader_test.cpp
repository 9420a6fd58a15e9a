// Programs that load libraries by name.
#include <dlfcn.h>

#include "tests/host/fixture.hpp"

namespace verbs {

TEST(Loader, AVersionedLookUpInLibibverbsFindsTheDevice) {
    void* const library = dlopen("libibverbs.so.1", RTLD_NOW);
    const auto list_devices =
        reinterpret_cast<decltype(&ibv_get_device_list)>(dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1"));
    const auto name_of =
        reinterpret_cast<decltype(&ibv_get_device_name)>(dlvsym(library, "ibv_get_device_name", "IBVERBS_1.1"));
    ASSERT_TRUE(list_devices != nullptr && name_of != nullptr);
    ibv_device** const list = list_devices(nullptr);
    ASSERT_NE(list[0], nullptr);
    EXPECT_STREQ(name_of(list[0]), "pvroce0");
    std::free(list);
}

TEST(Loader, TheCallersRunpathStillCounts) { EXPECT_NE(dlopen("libplugin.so", RTLD_NOW), nullptr) << dlerror(); }

}  // namespace verbs
