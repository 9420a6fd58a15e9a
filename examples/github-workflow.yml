# A project's RDMA tests on GitHub's own runners. This has not been run on GitHub.
#
# The project has pvroce's source as the submodule third_party/pvroce. `uses:` can also name a repository that holds it.
name: RDMA tests
on: push
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: ./third_party/pvroce
      - run: sudo apt-get install -y libibverbs-dev librdmacm-dev
      - run: pvroce run -- make test
