# Puts pvroce on the PATH of a GitHub Actions job. examples/github-workflow.yml shows its use.
#
# This has not been run on GitHub. The tests run the commands of its last step.
name: Set up pvroce
description: Gives a job's programs an RDMA device, with no root and no kernel module
inputs:
  tarball:
    description: The path of a tarball that scripts/package made. Without it, one is built in a container, and cached.
    default: ""
runs:
  using: composite
  steps:
    - if: inputs.tarball == ''
      id: source
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        echo "hash=$(tar -c --sort=name --mtime=@0 --exclude=.git . | sha256sum | cut -c1-32)" >>"$GITHUB_OUTPUT"
    - if: inputs.tarball == ''
      id: cache
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/pvroce-tarball
        key: pvroce-${{ runner.arch }}-${{ steps.source.outputs.hash }}
    - if: inputs.tarball == '' && steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: docker build --target tarball --output "$RUNNER_TEMP/pvroce-tarball" "$GITHUB_ACTION_PATH"
    - shell: bash
      env:
        TARBALL: ${{ inputs.tarball }}
      run: |
        tar -xf "${TARBALL:-$RUNNER_TEMP/pvroce-tarball/pvroce.tar.gz}" -C "$RUNNER_TEMP"
        echo "$RUNNER_TEMP/pvroce/bin" >>"$GITHUB_PATH"
