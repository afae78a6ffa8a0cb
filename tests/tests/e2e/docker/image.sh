# Makes the image `base`: a small Debian from the guest's own files, with the user `vscode`.
# It has the package's dependencies, and apt has no sources.
set -e
cd "$(mktemp -d)"
chmod 755 .
mkdir -p etc/apt/apt.conf.d etc/apt/preferences.d etc/apt/sources.list.d home/vscode/bin root \
    usr/bin usr/sbin usr/lib usr/lib64 var/cache/apt/archives/partial var/lib/apt/lists/partial \
    var/lib/dpkg/info var/lib/dpkg/updates var/log/apt
mkdir -m 1777 tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
programs=$(dpkg --listfiles bash coreutils dash diffutils dpkg grep libc-bin sed sudo tar | grep '^/.*bin/')
cp --parents --preserve=mode $programs /usr/bin/apt-get /usr/bin/nc /usr/lib/apt/methods/file \
    /usr/share/dpkg/*table /etc/profile /etc/bash.bashrc .
cp /srv/bin/probe usr/bin
# Between them, these use the libraries of the rest.
users=$(printf '/usr/bin/%s ' apt-get bash cp dpkg-deb egresswall expr nc sudo)
cp --parents $(ldd $users usr/lib/apt/methods/file | grep -o '[[:space:]]/[^ ]*' | sort -u) .
dpkg --status gcc-12-base libc6 libgcc-s1 libmnl0 libnftnl11 > var/lib/dpkg/status
printf 'root:x:0:0::/root:/bin/bash\nvscode:x:1000:1000::/home/vscode:/bin/bash\n' > etc/passwd
printf 'root:x:0:\nvscode:x:1000:\n' > etc/group
echo 'vscode ALL=(root) NOPASSWD:ALL' > etc/sudoers
chown -R 1000:1000 home/vscode
# As with nvm or npm's global programs, PATH starts with a directory of the user's.
tar -c . | docker import --change 'ENV PATH=/home/vscode/bin:/usr/sbin:/usr/bin' - base
