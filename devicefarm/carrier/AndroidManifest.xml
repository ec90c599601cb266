<?xml version="1.0" encoding="utf-8"?>
<!-- Device Farm wants an app with every run. This one has no code and does nothing. -->
<manifest xmlns:android="http://schemas.android.com/apk/res/android"
    package="dev.execubench.carrier" android:versionCode="1" android:versionName="1">
    <uses-sdk android:minSdkVersion="24" android:targetSdkVersion="35" />
    <application android:hasCode="false" android:label="execubench carrier" />
</manifest>
