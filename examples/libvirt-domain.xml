<!--
NOT RUN: the tests have no libvirt. They check only that the arguments are those of "pvroce qemu-args db".
Put a VM named db, with this MAC, in /etc/pvroce/libvirt-qemu.toml, and start pvroced@libvirt-qemu.
AppArmor or SELinux must let QEMU use /run/pvroce-libvirt-qemu.
-->
<domain type="kvm" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name>db</name>
  <memory unit="GiB">2</memory>
  <memoryBacking>
    <source type="memfd"/>
    <access mode="shared"/>
  </memoryBacking>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2"/>
      <source file="/var/lib/libvirt/images/db.qcow2"/>
      <target dev="vda" bus="virtio"/>
    </disk>
    <console type="pty"/>
  </devices>
  <qemu:commandline>
    <qemu:arg value="-netdev"/>
    <qemu:arg value="stream,id=pvroce-net-db,server=off,addr.type=unix,addr.path=/run/pvroce-libvirt-qemu/db.net"/>
    <qemu:arg value="-device"/>
    <qemu:arg value="vmxnet3,netdev=pvroce-net-db,mac=02:00:00:00:00:01,addr=10.0,multifunction=on,romfile="/>
    <qemu:arg value="-device"/>
    <qemu:arg value='{"driver":"vfio-user-pci","socket":{"type":"unix","path":"/run/pvroce-libvirt-qemu/db.vfio"},"addr":"10.1","x-no-posted-writes":true}'/>
  </qemu:commandline>
</domain>
