test_main = files('main.cpp')

unit_tests = test_main
foreach folder : [
  'abi', 'base', 'client', 'cm', 'daemon', 'diag', 'net', 'offload', 'pmd', 'pvrdma', 'queue', 'rm', 'roce', 'wire',
]
  subdir(folder)
endforeach
