# Only a RUNPATH leads to it.
shared_module('plugin', 'plugin.cpp')
